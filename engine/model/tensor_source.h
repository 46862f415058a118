// Finds a manifest's tensors in a checkpoint. Errors name the tensor.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/model/manifest.h"

namespace kdtree {

// Waits until every rank has come as far. Ranks that load in step find each
// other's reads in the page cache, however much larger the checkpoint is.
using KeepPace = std::function<absl::Status()>;

// The tensors of one matrix. Those that its format lacks have no file.
struct StoredMatrix {
  // Reads `shape`, which planning does not: there are 69,120 in Kimi K2.6, and
  // each would be a trip to the disk.
  absl::Status CheckStatedShape(const Slice& slice) const;

  std::string name;  // Ends in ".weight"; the others' names add to that.
  Tensor codes;
  Tensor scales;
  Tensor gain;
  Tensor shape;
};

// One of those tensors, as a slice's format and shape call for it.
struct StoredPart {
  Tensor StoredMatrix::*role;
  const char* ending;
  absl::InlinedVector<DType, 2> types;
  absl::InlinedVector<int64_t, 2> shape;
};

std::vector<StoredPart> StoredParts(const Slice& slice);

struct TensorSource {
  absl::StatusOr<StoredMatrix> FindMatrix(const Slice& slice) const;
  absl::StatusOr<Tensor> FindBias(const BiasEntry& entry) const;

  TensorSource Within(const std::string& module) const {
    return {checkpoint, prefix + module};
  }

  // Fails unless every tensor is there with the right type and shape. Reads
  // nothing.
  absl::Status Check(const Manifest& manifest) const;

  const Checkpoint* checkpoint = nullptr;
  std::string prefix;  // Of every name.
  KeepPace keep_pace;  // Called after each layer's experts, if set.
};

}  // namespace kdtree
