// The tensors of a model folder, by name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "engine/checkpoint/safetensors.h"

namespace kdtree {

// Movable, and safe to share between threads.
class Checkpoint {
 public:
  // Opens the shards that model.safetensors.index.json lists or, without an
  // index, model.safetensors. Checks every header but reads no weights.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& dir);

  // Fails unless the tensor exists with this shape and an allowed type. It can
  // be read while the checkpoint lives.
  absl::StatusOr<Tensor> Find(std::string_view name,
                              absl::Span<const DType> allowed,
                              absl::Span<const int64_t> shape) const;

  bool Contains(std::string_view name) const;
  // In no particular order.
  void ForEach(
      absl::FunctionRef<void(const std::string& name, DType)> visit) const;
  size_t size() const { return shard_of_.size(); }

 private:
  static absl::StatusOr<Checkpoint> OpenSharded(
      const std::filesystem::path& index_path);
  static absl::StatusOr<Checkpoint> OpenSingle(
      const std::filesystem::path& path);

  // The file that lists the tensors: the index, or the only shard.
  std::filesystem::path listing_;
  std::vector<SafetensorsFile> shards_;
  absl::flat_hash_map<std::string, int> shard_of_;
};

}  // namespace kdtree
