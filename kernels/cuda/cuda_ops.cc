#include "kernels/cuda/cuda_ops.h"

#include "kernels/cuda/draft.h"
#include "kernels/cuda/linear.h"
#include "kernels/cuda/mla.h"
#include "kernels/cuda/mla_dealt.h"
#include "kernels/cuda/moe.h"
#include "kernels/cuda/move_pages.h"
#include "kernels/cuda/prompt.h"
#include "kernels/cuda/real.h"
#include "kernels/cuda/residual.h"
#include "kernels/cuda/sample.h"
#include "kernels/cuda/settle.h"
#include "kernels/cuda/tree.h"
#include "kernels/cuda/weights.h"

namespace kdtree::cuda {

void CudaOps::Linear(const LinearParams& p) {
  const LinearOutput out = p.out != nullptr
                               ? Rounded(AsBf16(p.out), p.weight.rows)
                               : LinearOutput{.exact = p.logits};
  cuda::Linear(queue_, blas_, {AsBf16(p.x), p.rows, {p.weight, out}});
}

void CudaOps::Mlp(const MlpParams& p) {
  const auto& [gate_up, down] = p.weights;
  Bf16* activations = workspace_.mlp_activations;
  cuda::Linear(
      queue_, blas_,
      {AsBf16(p.x), p.rows, {gate_up, Activated(activations, gate_up.rows)}});
  cuda::Linear(
      queue_, blas_,
      {activations, p.rows, {down, Rounded(AsBf16(p.out), down.rows)}});
}

// The query's norm needs no launch: its gain is applied as the latent is
// stored, and its divisor, which query_up passes through, when it is absorbed.
void CudaOps::MlaProject(const MlaProjectParams& p) {
  const MlaWeights& w = p.weights;
  const bool low_rank = w.query_norm != nullptr;
  LinearOutput down = Rounded(
      low_rank ? workspace_.query_latents : workspace_.queries, w.query_rank());
  down.gain = w.query_norm;
  down.squares = low_rank ? workspace_.query_squares : nullptr;
  down.exact = workspace_.mla_down;
  cuda::Linear(queue_, blas_,
               {.x = AsBf16(p.x),
                .rows = p.batch.size,
                .first = {w.down, down},
                .follows_all_reduce = collective_ != nullptr});
  if (low_rank) {
    cuda::Linear(queue_, blas_,
                 {workspace_.query_latents,
                  p.batch.size,
                  {w.query_up, Rounded(workspace_.queries, w.query_up.rows)}});
  }
  const MlaProjections projections = {
      workspace_.mla_down, workspace_.query_squares, workspace_.queries};
  MlaProjectParams absorbed = p;
  absorbed.batch = AbsorbedPart(p.batch);
  AbsorbAndCache(queue_, absorbed, projections);
  CacheAndRotate(queue_, p, projections, absorbed.batch.size);
  // Attention fetches a tree's context before its wait, and the end of that may
  // be a chunk of this batch.
  if (absorbed.batch.size < p.batch.size) Settle(queue_);
}

void CudaOps::MlaAttend(const MlaAttendParams& p) {
  MlaAttendParams absorbed = p;
  absorbed.batch = AbsorbedPart(p.batch);
  if (p.cache.share.is_dealt()) {
    AttendDealt(queue_, *collective_, absorbed, workspace_.attention,
                workspace_.partials, workspace_.dealt);
  } else if (absorbed.batch.size > 0) {
    AttendSpans(queue_, absorbed, workspace_.attention, workspace_.partials);
    MergeSpans(queue_, absorbed, workspace_.attention, workspace_.partials);
  }
  AttendExpanded(queue_, blas_, collective_, p, absorbed.batch,
                 workspace_.prompt);
}

void CudaOps::Moe(const MoeParams& p) {
  if (p.batch.size == 0) return;
  const MoeWeights& w = p.weights;
  const auto& [gate_up, down] = w.shared;
  cuda::Linear(
      queue_, blas_,
      {AsBf16(p.x),
       p.batch.size,
       {w.router, {.exact = workspace_.router_logits}},
       {gate_up, Activated(workspace_.mlp_activations, gate_up.rows)}});

  LinearOutput last_term =
      Rounded(AsBf16(p.terms) + ptrdiff_t{w.top_k} * down.rows, down.rows);
  last_term.rounded_stride *= w.top_k + 1;
  const bool is_decode = p.batch.size <= kSameBitsRows;
  ExpertGroups groups = workspace_.groups;
  groups.expert_capacity = RoundUp(p.batch.size, kVisitsAtOnce);
  RouteBeside(queue_, blas_, {workspace_.router_logits, p, groups},
              {workspace_.mlp_activations, p.batch.size, {down, last_term}});
  (is_decode ? DecodeExperts : PrefillExperts)(queue_, p, groups,
                                               workspace_.expert_activations);
}

void CudaOps::PackExperts(const PackExpertsParams& p) {
  cuda::PackExperts(queue_, p);
}
void CudaOps::FillRandom(const FillRandomParams& p) {
  cuda::FillRandom(queue_, p);
}
void CudaOps::Embed(const EmbedParams& p) { cuda::Embed(queue_, p); }
void CudaOps::AllReduceAddNorm(const AddNormParams& p) {
  collective_ ? collective_->AllReduceAddNorm(p) : AddNorm(queue_, p);
}
// A second half reads each layer's weights again, which takes about this long.
bool CudaOps::PaysToLag(int rows) const {
  constexpr double kSecondHalfSeconds = 400e-6;
  return collective_ && collective_->LagSeconds(rows) > kSecondHalfSeconds;
}
void CudaOps::CatchUp() {
  if (collective_) collective_->CatchUp();
}
void CudaOps::PlanAttention(const Batch& batch, const KvShare& share) {
  const Batch absorbed = AbsorbedPart(batch);
  if (absorbed.size == 0) return;
  share.is_dealt()
      ? PlanDealt(queue_, absorbed, share, workspace_.attention,
                  workspace_.dealt)
      : cuda::PlanAttention(queue_, absorbed, workspace_.attention);
}
void CudaOps::DraftBlocks(const DraftBlocksParams& p) {
  cuda::DraftBlocks(queue_, p);
}
void CudaOps::DraftAttend(const DraftAttendParams& p) {
  cuda::DraftAttend(queue_, workspace_.drafting, p);
}
void CudaOps::StoreDraftKv(const StoreDraftKvParams& p) {
  cuda::StoreDraftKv(queue_, p);
}
void CudaOps::TopCandidates(const TopCandidatesParams& p) {
  cuda::TopCandidates(queue_, collective_, workspace_.sampling, p);
}
void CudaOps::ApplyPlan(const ApplyPlanParams& p) {
  cuda::ApplyPlan(queue_, p);
}
void CudaOps::BuildTrees(const BuildTreesParams& p) {
  cuda::BuildTrees(queue_, p);
}
void CudaOps::PruneTrees(const PruneTreesParams& p) {
  cuda::PruneTrees(queue_, p);
}
void CudaOps::PackRows(const PackRowsParams& p) { cuda::PackRows(queue_, p); }
void CudaOps::Sample(const SampleParams& p) {
  cuda::Sample(queue_, collective_, workspace_.sampling, p);
}
void CudaOps::AcceptTrees(const AcceptTreesParams& p) {
  cuda::AcceptTrees(queue_, p);
}
void CudaOps::CompactKv(const CompactKvParams& p) {
  cuda::CompactKv(queue_, p);
}

void CudaOps::MovePages(const MovePagesParams& p) {
  cuda::MovePages(queue_, p);
}

void CudaOps::AllGather(const void* mine, void* all, size_t bytes) {
  if (collective_ != nullptr) return collective_->AllGather(mine, all, bytes);
  Copy(all, mine, bytes);
}

}  // namespace kdtree::cuda
