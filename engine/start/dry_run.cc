#include "engine/start/dry_run.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "engine/start/placement.h"
#include "engine/start/sizing.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/expert_shape.h"

namespace kdtree {
namespace {

class ImaginedGpu final : public cpu::CpuBackend {
 public:
  ImaginedGpu(size_t bytes, int ranks)
      : CpuBackend(nullptr), bytes_(bytes), ranks_(ranks) {}

  std::string name() const override { return "an imagined GPU"; }
  MemoryInfo memory() const override {
    return {.free = bytes_ - std::min(bytes_, kGpuOverheadBytes),
            .total = bytes_};
  }
  size_t real_size() const override { return sizeof(Bf16); }
  size_t ExpertBytes(const ExpertBank& bank) const override {
    return cuda::ExpertBytes(bank);
  }
  size_t ScratchBytes(const OpLimits& limits) const override {
    return ForecastGpuScratchBytes(limits, ranks_);
  }

 private:
  size_t bytes_;
  int ranks_;
};

// "INT4 routed experts, BF16 attention, ..."
std::string DescribeFormats(const KimiWeights& weights) {
  std::map<std::string, std::set<std::string>> formats;
  const auto note = [&](const char* part, Format format) {
    formats[part].insert(FormatName(format));
  };
  for (const KimiLayer& layer : weights.layers) {
    note("attention", layer.attention.down.format);
    note("attention", layer.attention_out.format);
    if (const auto* moe = std::get_if<MoeWeights>(&layer.ffn)) {
      note("routed experts", moe->routed.format);
      note("shared experts", moe->shared.down.format);
    } else {
      note("dense layers", std::get<MlpWeights>(layer.ffn).down.format);
    }
  }
  return absl::StrJoin(formats, ", ", [](std::string* out, const auto& part) {
    absl::StrAppend(out, absl::StrJoin(part.second, " and "), " ", part.first);
  });
}

absl::StatusOr<std::string> PlanFor(const EngineOptions& options,
                                    const ModelConfigs& configs, int ranks,
                                    double gpu_gib) {
  const TargetConfig& target = *configs.target;
  const auto gpu = ImagineGpu(static_cast<size_t>(gpu_gib * (1 << 30)), ranks);
  ASSIGN_OR_RETURN(RankSpec spec, ChooseSpec(options, target, configs.draft,
                                             {.ranks = ranks}));
  ASSIGN_OR_RETURN(const MemoryPlan plan, FitToDevice(options, *gpu, spec));
  spec.limits.pages_per_slot = 1;
  return absl::StrFormat(
      "Formats: %s\nGPUs: %d of %g GiB\nEach GPU: %s\n"
      "Context: %d tokens, of the model's %d\n",
      DescribeFormats(Layout::At(nullptr, *gpu, spec, /*pages=*/0).kimi), ranks,
      gpu_gib, Describe(plan), plan.max_model_len,
      target.max_position_embeddings);
}

}  // namespace

std::unique_ptr<Backend> ImagineGpu(size_t memory_bytes, int ranks) {
  return std::make_unique<ImaginedGpu>(memory_bytes, ranks);
}

absl::StatusOr<std::string> DryRun(const EngineOptions& options,
                                   double gpu_gib) {
  ASSIGN_OR_RETURN(const ModelConfigs configs, LoadConfigs(options));
  ASSIGN_OR_RETURN(const int most, ChooseRanks(options, kMaxRanks));
  std::map<int, absl::StatusOr<std::string>> plans;
  std::vector<int> fitting;
  EngineOptions tried = options;
  for (int ranks = 1; ranks <= kMaxRanks; ranks *= 2) {
    tried.tensor_parallel_size = ranks;
    if (!ChooseRanks(tried, kMaxRanks).ok()) continue;
    plans[ranks] = PlanFor(options, configs, ranks, gpu_gib);
    if (plans[ranks].ok()) fitting.push_back(ranks);
  }
  const int ranks = options.tensor_parallel_size.value_or(
      fitting.empty() ? most : fitting.front());
  const absl::StatusOr<std::string>& plan = plans.at(ranks);
  const std::string counts =
      absl::StrCat("GPU counts that suffice: ",
                   fitting.empty() ? "none" : absl::StrJoin(fitting, ", "));
  if (plan.ok()) return absl::StrCat(*plan, counts, "\n");
  if (!absl::IsResourceExhausted(plan.status())) return plan.status();
  return absl::ResourceExhaustedError(
      absl::StrFormat("on %d of %g GiB, %s. %s", ranks, gpu_gib,
                      plan.status().message(), counts));
}

}  // namespace kdtree
