#pragma once

#include <span>

#include "engine/model/filler.h"

namespace kdtree {

// Makes weights on the device. Ranks that hold the same slice of a tensor get
// the same values.
class RandomFiller : public Filler {
 public:
  // `staged` is device memory for at least one expert that is not yet packed.
  RandomFiller(Backend& backend, std::span<std::byte> staged)
      : backend_(backend), staged_(staged) {}

  void Fill(const MatrixEntry& entry) override;
  void Fill(const BiasEntry& entry) override;
  void Fill(const ExpertsEntry& entry) override;
  absl::Status Finish() override { return backend_.Finish(); }

 private:
  void FillExperts(const StagedExperts& staged);

  Backend& backend_;
  std::span<std::byte> staged_;
};

}  // namespace kdtree
