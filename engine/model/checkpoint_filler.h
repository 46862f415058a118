#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "engine/model/filler.h"
#include "engine/model/lane.h"
#include "engine/model/tensor_source.h"

namespace kdtree {

// Copies slices of a checkpoint to the device, on several threads and in any
// order. Reads go through the page cache, where the ranks of a machine share
// what any of them has fetched.
class CheckpointFiller : public Filler {
 public:
  // Enough to keep an array of SSDs busy, or PCIe from the page cache.
  static constexpr int kLanes = 16;

  // Each lane takes an equal part of `pinned`, and of `staged`, where it
  // gathers an expert on the device.
  CheckpointFiller(Backend& backend, const TensorSource& source,
                   std::span<std::byte> pinned, std::span<std::byte> staged)
      : backend_(backend), source_(source), pinned_(pinned), staged_(staged) {}

  void Fill(const MatrixEntry& entry) override;
  void Fill(const BiasEntry& entry) override;
  void Fill(const ExpertsEntry& entry) override;
  absl::Status Finish() override;

 private:
  using Job = std::function<absl::Status(Lane&, std::byte* staged)>;

  Backend& backend_;
  const TensorSource& source_;
  std::span<std::byte> pinned_;
  std::span<std::byte> staged_;
  std::vector<Job> jobs_;
};

}  // namespace kdtree
