// Where the values of a manifest's entries come from.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "engine/model/manifest.h"

namespace kdtree {

// Some experts of an entry, on their way into its bank.
struct StagedExperts {
  size_t Bytes(const Mosaic& mosaic) const {
    return size_t{1} * experts.count * mosaic.rows * mosaic.layout().bytes;
  }

  std::byte* gate_up() const { return memory; }
  std::byte* down() const { return memory + Bytes(entry->gate_up); }

  MlpWeights weights() const {
    const auto stack = [&](const Mosaic& mosaic, const std::byte* data) {
      return Matrix{reinterpret_cast<const Bf16*>(data),
                    experts.count * mosaic.rows, mosaic.cols, mosaic.format};
    };
    return {stack(entry->gate_up, gate_up()), stack(entry->down, down())};
  }

  void Pack(Ops& ops) const {
    ops.PackExperts({weights(), experts.first, experts.count, entry->bank});
  }

  const ExpertsEntry* entry = nullptr;
  Range experts;
  std::byte* memory = nullptr;  // On the device.
};

// Of one expert, before it is packed.
inline size_t StoredExpertBytes(const ExpertsEntry& entry) {
  const StagedExperts one = {.entry = &entry, .experts = {0, 1}};
  return one.Bytes(entry.gate_up) + one.Bytes(entry.down);
}

// Writes entries to the device. They must outlive it.
class Filler {
 public:
  virtual ~Filler() = default;

  virtual void Fill(const MatrixEntry& entry) = 0;
  virtual void Fill(const BiasEntry& entry) = 0;
  virtual void Fill(const ExpertsEntry& entry) = 0;

  // Returns when the device holds all that has been asked for, or on a failure
  // has stopped working on it.
  virtual absl::Status Finish() = 0;
};

}  // namespace kdtree
