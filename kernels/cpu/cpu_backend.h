// The class behind MakeCpuBackend. Each group of ops is defined in the file
// that is named above it.
#pragma once

#include <memory>
#include <utility>

#include "kernels/backend.h"
#include "kernels/collective.h"

namespace kdtree::cpu {

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(std::unique_ptr<Collective> collective)
      : collective_(std::move(collective)) {}

  std::string name() const override { return "cpu"; }
  size_t real_size() const override { return sizeof(float); }

  // An op takes its temporaries from the heap, and has run when it returns.
  size_t ScratchBytes(const OpLimits&) const override { return 0; }
  absl::Status Reserve(const OpLimits&) override { return absl::OkStatus(); }
  bool has_graphs() const override { return false; }
  absl::Status Wait(Mark) override { return absl::OkStatus(); }
  absl::StatusOr<std::function<void()>> Record(
      std::function<void()> enqueue) override {
    return enqueue;
  }

  // backend.cc
  MemoryInfo memory() const override;
  absl::StatusOr<Buffer> Allocate(size_t bytes) override;
  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override;
  void Copy(void* to, const void* from, size_t bytes) override;
  std::unique_ptr<CopyQueue> OpenCopyQueue() override;
  Mark PlaceMark() override;
  double Seconds(Mark from, Mark to) override;
  void FillRandom(const FillRandomParams& params) override;

  // dense.cc
  void Embed(const EmbedParams& params) override;
  void Linear(const LinearParams& params) override;
  void AllReduceAddNorm(const AddNormParams& params) override;

  // feed_forward.cc
  size_t ExpertBytes(const ExpertBank& bank) const override;
  void PackExperts(const PackExpertsParams& params) override;
  void Mlp(const MlpParams& params) override;
  void Moe(const MoeParams& params) override;

  // mla.cc
  void PlanAttention(const Batch&, const KvShare&) override {}
  void MlaProject(const MlaProjectParams& params) override;
  void MlaAttend(const MlaAttendParams& params) override;

  // draft_attention.cc
  void DraftAttend(const DraftAttendParams& params) override;
  void StoreDraftKv(const StoreDraftKvParams& params) override;

  // sample.cc
  void TopCandidates(const TopCandidatesParams& params) override;
  void Sample(const SampleParams& params) override;

  // step.cc
  void ApplyPlan(const ApplyPlanParams& params) override;
  void DraftBlocks(const DraftBlocksParams& params) override;
  void BuildTrees(const BuildTreesParams& params) override;
  void PruneTrees(const PruneTreesParams& params) override;
  void PackRows(const PackRowsParams& params) override;
  void AcceptTrees(const AcceptTreesParams& params) override;
  void CompactKv(const CompactKvParams& params) override;
  void MovePages(const MovePagesParams& params) override;
  void AllGather(const void* mine, void* all, size_t bytes) override;

 private:
  std::unique_ptr<Collective> collective_;  // Null for a rank that is alone.
};

}  // namespace kdtree::cpu
