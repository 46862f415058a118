#include "engine/start/sizing.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/schedule/budget.h"
#include "engine/step/rank.h"

namespace kdtree {
namespace {

// Far above real use. They keep a step's sizes within 32 bits.
constexpr int kMaxNumSeqs = 4096;
constexpr int kMaxNumBatchedTokens = 1 << 15;

absl::Status CheckAtMost(const char* flag, int value, int limit) {
  if (value <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(flag, " is ", value, ", but the limit is ", limit));
}

absl::StatusOr<StepLimits> ChooseLimits(const EngineOptions& options,
                                        Speculation speculation) {
  RETURN_IF_ERROR(
      CheckAtMost("--max-num-seqs", options.max_num_seqs, kMaxNumSeqs));
  RETURN_IF_ERROR(CheckAtMost("--max-num-batched-tokens",
                              options.max_num_batched_tokens,
                              kMaxNumBatchedTokens));
  return StepLimits{.slots = options.max_num_seqs,
                    .tree_budget = TreeBudget(speculation),
                    .tree_rows = TreeRows(speculation, options.max_num_seqs),
                    .chunk_tokens = options.max_num_batched_tokens};
}

}  // namespace

absl::StatusOr<Speculation> ChooseSpeculation(const EngineOptions& options) {
  if (!options.draft_model.empty()) {
    return options.speculation.value_or(
        Speculation{.kind = Speculation::Kind::kAuto});
  }
  if (options.speculation && TreeBudget(*options.speculation) > 0) {
    return absl::InvalidArgumentError(
        "--speculation needs a drafter: pass --draft-model");
  }
  return Speculation{};
}

absl::StatusOr<RankSpec> ChooseSpec(const EngineOptions& options,
                                    const TargetConfig& target,
                                    const std::optional<DraftConfig>& draft,
                                    Shard shard) {
  ASSIGN_OR_RETURN(const Speculation speculation, ChooseSpeculation(options));
  ASSIGN_OR_RETURN(const StepLimits limits, ChooseLimits(options, speculation));
  return RankSpec{.target = target,
                  .draft = limits.tree_budget > 0 ? draft : std::nullopt,
                  .shard = shard,
                  .limits = limits,
                  .kv_format = options.kv_cache_dtype == KvCacheDtype::kFp8
                                   ? KvFormat::kFp8
                                   : KvFormat::kReal,
                  .deals_kv = options.decode_context_parallel_size > 1};
}

absl::StatusOr<MemoryPlan> FitToDevice(const EngineOptions& options,
                                       const Backend& backend, RankSpec spec,
                                       int ranks_per_device) {
  const MemoryInfo whole = backend.memory();
  const auto measure = [&](int pages_per_slot) {
    spec.limits.pages_per_slot = pages_per_slot;
    return Rank::Measure(backend, spec);
  };
  return PlanMemory(
      options, {.device = {.free = whole.free / ranks_per_device,
                           .total = whole.total / ranks_per_device},
                .on_gpu = IsGpu(backend),
                .max_position_embeddings = spec.target.max_position_embeddings,
                .measure = measure});
}

}  // namespace kdtree
