#include "engine/start/placement.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "engine/checkpoint/config.h"
#include "engine/model/dflash.h"
#include "engine/model/kimi.h"
#include "engine/step/host_collective.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"

namespace kdtree {
namespace {

absl::Status CheckRanks(int ranks, const EngineOptions& options,
                        const ModelConfigs& configs, int gpus) {
  if (ranks < 1 || ranks > kMaxRanks || (ranks & (ranks - 1)) != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("it must be a power of two, up to ", kMaxRanks));
  }
  if (ranks % options.nnodes != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("it must be a multiple of --nnodes ", options.nnodes));
  }
  if (const int size = options.decode_context_parallel_size;
      size != 1 && size != ranks) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--decode-context-parallel-size must be the same or 1, not ", size));
  }
  if (gpus > 0 && !options.share_gpu && ranks / options.nnodes > gpus) {
    return absl::InvalidArgumentError(absl::StrCat("this machine would need ",
                                                   ranks / options.nnodes,
                                                   " GPUs and sees ", gpus));
  }
  if (!configs.target) return absl::OkStatus();
  const Shard shard = {.ranks = ranks};
  RETURN_IF_ERROR(CheckKimiSplit(*configs.target, shard));
  if (!configs.draft) return absl::OkStatus();
  return CheckDflashSplit(*configs.draft, configs.target->hidden_size, shard);
}

}  // namespace

absl::StatusOr<ModelConfigs> LoadConfigs(const EngineOptions& options) {
  ModelConfigs configs;
  if (options.model.empty()) return configs;
  ASSIGN_OR_RETURN(configs.target, LoadTargetConfig(options.model));
  const bool off = options.speculation &&
                   options.speculation->kind == Speculation::Kind::kOff;
  if (options.draft_model.empty() || off) return configs;
  ASSIGN_OR_RETURN(configs.draft,
                   LoadDraftConfig(options.draft_model, *configs.target));
  return configs;
}

bool UsesGpu(const EngineOptions& options) {
  return options.device == DeviceKind::kAuto
             ? HasNvidiaDriver()
             : options.device == DeviceKind::kCuda;
}

absl::StatusOr<int> ChooseRanks(const EngineOptions& options, int gpus) {
  if (gpus == 0 && options.share_gpu) {
    return absl::InvalidArgumentError("--share-gpu needs --device cuda");
  }
  ASSIGN_OR_RETURN(const ModelConfigs configs, LoadConfigs(options));
  std::vector<int> sizes;
  for (int ranks = 1; ranks <= kMaxRanks; ++ranks) {
    if (CheckRanks(ranks, options, configs, gpus).ok()) sizes.push_back(ranks);
  }
  const bool fills_gpus = gpus > 0 && !options.share_gpu && !sizes.empty();
  const int ranks = options.tensor_parallel_size.value_or(
      fills_gpus ? sizes.back() : options.nnodes);
  const absl::Status fits = CheckRanks(ranks, options, configs, gpus);
  if (fits.ok()) return ranks;
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot run with --tensor-parallel-size ", ranks, ": ", fits.message(),
      sizes.empty() ? "; no size works" : "; sizes that work: ",
      absl::StrJoin(sizes, ", ")));
}

absl::StatusOr<int> ChooseRanks(const EngineOptions& options) {
  if (!UsesGpu(options)) return ChooseRanks(options, /*gpus=*/0);
  if (CountGpus() == 0) RETURN_IF_ERROR(MakeCudaBackend().status());  // Why.
  return ChooseRanks(options, CountGpus());
}

int RanksPerDevice(const EngineOptions& options, int ranks) {
  return UsesGpu(options) && !options.share_gpu ? 1 : ranks / options.nnodes;
}

std::chrono::seconds StepTimeout(const EngineOptions& options) {
  using std::chrono::minutes;
  return options.step_timeout.value_or(minutes(UsesGpu(options) ? 1 : 60));
}

int GpuOf(const EngineOptions& options, Shard shard) {
  return options.share_gpu ? 0 : shard.rank % (shard.ranks / options.nnodes);
}

absl::StatusOr<std::unique_ptr<Backend>> MakeLoneBackend(
    const EngineOptions& options, Shard shard) {
  if (!UsesGpu(options)) return MakeCpuBackend();
  return MakeCudaBackend({.device = GpuOf(options, shard),
                          .overlap = !options.disable_kernel_overlap});
}

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(
    const EngineOptions& options, Peers& peers) {
  const bool alone = peers.ranks() == 1;
  if (!UsesGpu(options)) {
    return MakeCpuBackend(alone ? nullptr : MakeHostCollective(peers));
  }
  CudaOptions cuda = {
      .device = GpuOf(options, peers.shard()),
      .overlap = !options.disable_kernel_overlap,
      .rendezvous = alone ? nullptr : &peers,
      .one_machine = options.nnodes == 1,
      .disable_custom_all_reduce = options.disable_custom_all_reduce,
      .all_to_all = options.decode_context_parallel_size > 1,
      .wait_limit = StepTimeout(options)};
  cuda.start_limit = std::min<std::chrono::milliseconds>(
      cuda.start_limit, options.startup_timeout);
  if (options.share_gpu && !alone) {
    cuda.sharing = CudaOptions::Sharing::kProcesses;
  }
  // A timeout ends the group before the back end can explain it.
  peers.set_stall_advice(kJoinAdvice);
  auto backend = MakeCudaBackend(cuda);
  peers.set_stall_advice("");
  return backend;
}

}  // namespace kdtree
