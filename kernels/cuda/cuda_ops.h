// Each op as a sequence of launches.
#pragma once

#include <cublas_v2.h>

#include "kernels/backend.h"
#include "kernels/cuda/collectives/gpu_collective.h"
#include "kernels/cuda/queue.h"
#include "kernels/cuda/workspace.h"

namespace kdtree::cuda {

// The half of the back end that computes. backend.cc has the half that owns.
class CudaOps : public Backend {
 public:
  void PackExperts(const PackExpertsParams& params) final;
  void FillRandom(const FillRandomParams& params) final;
  void Embed(const EmbedParams& params) final;
  void Linear(const LinearParams& params) final;
  void Mlp(const MlpParams& params) final;
  void AllReduceAddNorm(const AddNormParams& params) final;
  bool PaysToLag(int rows) const final;
  void CatchUp() final;
  void PlanAttention(const Batch& batch, const KvShare& share) final;
  void MlaProject(const MlaProjectParams& params) final;
  void MlaAttend(const MlaAttendParams& params) final;
  void Moe(const MoeParams& params) final;
  void DraftBlocks(const DraftBlocksParams& params) final;
  void DraftAttend(const DraftAttendParams& params) final;
  void StoreDraftKv(const StoreDraftKvParams& params) final;
  void TopCandidates(const TopCandidatesParams& params) final;
  void ApplyPlan(const ApplyPlanParams& params) final;
  void BuildTrees(const BuildTreesParams& params) final;
  void PruneTrees(const PruneTreesParams& params) final;
  void PackRows(const PackRowsParams& params) final;
  void Sample(const SampleParams& params) final;
  void AcceptTrees(const AcceptTreesParams& params) final;
  void CompactKv(const CompactKvParams& params) final;
  void MovePages(const MovePagesParams& params) final;
  void AllGather(const void* mine, void* all, size_t bytes) final;

  Queue& queue() { return queue_; }

 protected:
  explicit CudaOps(Queue queue) : queue_(queue) {}

  const Gpu& gpu() const { return queue_.gpu(); }

  void UseWorkspace(const Workspace& workspace, cublasHandle_t blas) {
    workspace_ = workspace;
    blas_ = {.handle = blas,
             .sums = workspace.blas_sums,
             .weights = workspace.blas_weights};
  }

  void UseCollective(GpuCollective* collective) { collective_ = collective; }

 private:
  Queue queue_;
  GpuCollective* collective_ = nullptr;  // Null for a rank that is alone.
  Workspace workspace_;
  Blas blas_;
};

}  // namespace kdtree::cuda
