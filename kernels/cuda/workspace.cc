#include "kernels/cuda/workspace.h"

#include <algorithm>

#include "kernels/arena.h"
#include "kernels/cuda/draft.h"
#include "kernels/cuda/sample.h"

namespace kdtree::cuda {

Workspace::Workspace(const OpLimits& limits, const Gpu& gpu, int ranks,
                     std::byte* memory) {
  const size_t rows = limits.rows;
  Arena lasting(memory);
  groups.counters = lasting.Take<RouteCounters>(1);
  zeroed_bytes = lasting.used();
  const int local_rows = DealtScratch::LocalRows(limits);
  const int planned_rows = std::max(limits.rows, local_rows);
  attention.capacity = PartialCapacity(
      planned_rows, std::max(limits.tree_rows, local_rows), limits.context);
  attention.lists = lasting.Take<AttentionItem>(attention.list_room());
  attention.items = lasting.Take<AttentionItem>(attention.capacity);
  attention.order = lasting.Take<int32_t>(attention.capacity);
  attention.ranges = lasting.Take<PartialRange>(planned_rows);
  dealt.rows = lasting.Take<Row>(local_rows);
  dealt.ranges = lasting.Take<PartialRange>(local_rows / limits.kv_ranks);
  blas = lasting.Take<std::byte>(kBlasBytes);
  blas_weights = lasting.Take<Bf16>(limits.quantized_weights);

  Arena project = lasting;
  mla_down = project.Take<float>(rows * (limits.query_rank + kMlaCellDim));
  query_latents = project.Take<Bf16>(rows * limits.query_rank);
  query_squares = project.Take<float>(rows * limits.query_rank / 4);
  queries = project.Take<Bf16>(rows * limits.heads * kQueryDim);

  Arena attend = lasting;
  const size_t partial_heads =
      static_cast<size_t>(attention.capacity) * limits.heads;
  partials.latents = attend.Take<Bf16>(partial_heads * kLatentDim);
  partials.states = attend.Take<SoftmaxState>(partial_heads);
  const size_t local_heads = static_cast<size_t>(local_rows) * limits.heads;
  dealt.gathered = attend.Take<Bf16>(local_heads * kMlaCellDim);
  dealt.queries = attend.Take<Bf16>(local_heads * kMlaCellDim);
  dealt.sent = attend.Take<FoldedHead>(local_heads);
  dealt.received = attend.Take<FoldedHead>(local_heads);

  Arena expand = lasting;
  prompt = PromptScratch::Take(expand, limits);

  Arena mlp = lasting;

  blas_sums = mlp.Take<float>(rows * 2 * limits.mlp_width);
  mlp_activations = mlp.Take<Bf16>(rows * limits.mlp_width);
  router_logits = mlp.Take<float>(rows * RoundUp(limits.experts, 16));

  groups.finished_strips = mlp.Take<int32_t>(rows * limits.top_k);
  groups.visits =
      mlp.Take<Visit>(RoundUp<size_t>(rows, kVisitsAtOnce) * limits.experts);
  groups.listed = mlp.Take<PrefillGroup>(rows * limits.top_k);
  expert_activations =
      mlp.Take<Bf16>(rows * (limits.top_k + 1) * limits.expert_width);

  Arena sample = lasting;
  sampling = sample.Take<std::byte>(SampleScratchBytes(limits, ranks));

  Arena draft = lasting;
  drafting = draft.Take<std::byte>(DraftScratchBytes(limits, gpu));

  bytes = std::max({project.used(), attend.used(), expand.used(), mlp.used(),
                    sample.used(), draft.used()});
}

}  // namespace kdtree::cuda
