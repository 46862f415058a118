// The list of one rank's weights. A model describes each array once; that gives
// it a place in an arena, and tells the loader how to fill it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "engine/checkpoint/rope.h"
#include "engine/model/slice.h"
#include "kernels/arena.h"
#include "kernels/backend.h"

namespace kdtree {

// What a Matrix's sides must be multiples of.
inline constexpr int kMatrixRowUnit = 16;
inline constexpr int kMatrixColUnit = 32;

// The gain, with random weights, of a matrix that adds to the residual stream.
// It is small so that each row stays mostly its own embedding. Otherwise rows
// drift together from layer to layer, and all choose the same few experts.
inline constexpr float kResidualGain = 0.05F;

// Of the values that stand in for a checkpoint's.
struct Distribution {
  float mean = 0;
  float deviation = 0;
};

struct MatrixEntry {
  std::byte* data = nullptr;
  int rows = 0;  // Those past the mosaic's are zero.
  Mosaic mosaic;
  Distribution random;
};

// FP32 on the device, from FP32 or BF16.
struct BiasEntry {
  float* data = nullptr;
  std::string tensor;
  int size = 0;
};

struct ExpertsEntry {
  // Starts the names of that expert's slices.
  std::string PrefixOf(int expert) const {
    return prefix + std::to_string(expert) + ".";
  }

  ExpertBank bank;
  std::string prefix;
  Mosaic gate_up;
  Mosaic down;
};

// Comes from the config, not from a tensor.
struct TableEntry {
  uint64_t* data = nullptr;
  std::vector<uint64_t> values;
};

struct Manifest {
  struct Entry {
    std::variant<MatrixEntry, BiasEntry, ExpertsEntry, TableEntry> what;
    size_t end = 0;  // The bytes of all entries up to and including this one.
  };

  size_t bytes() const { return entries.empty() ? 0 : entries.back().end; }

  std::vector<Entry> entries;
};

// Adds entries to a manifest, and returns each as the ops take it.
class ManifestWriter {
 public:
  ManifestWriter(const Backend& backend, Arena& arena, Manifest& manifest,
                 Quantization quantization = Quantization())
      : backend_(backend),
        arena_(arena),
        manifest_(manifest),
        quantization_(std::move(quantization)),
        start_(arena.used()) {}

  // With random weights, inputs of size 1 give outputs of size `gain`.
  Matrix AddMatrix(Mosaic mosaic, float gain = 1);
  Matrix AddMatrix(const Slice& slice, float gain = 1);
  // Decodes what the checkpoint has quantised.
  Matrix AddBf16Matrix(Mosaic mosaic);
  MlpWeights AddMlp(const MlpSlices& slices);
  ExpertBank AddExperts(std::string prefix, int experts,
                        const MlpSlices& slices);
  Norm AddNorm(std::string tensor, int size, float epsilon);
  Norm AddNorms(Mosaic mosaic, float epsilon);
  const float* AddBias(std::string tensor, int size);
  Rotary AddRotary(const Rope& rope);

 private:
  Mosaic WithFormats(Mosaic mosaic) const;
  Matrix AddPadded(Mosaic mosaic, float gain);
  const Bf16* AddRows(Mosaic mosaic, int rows, Distribution random);

  template <typename T>
  void Append(T entry);

  const Backend& backend_;
  Arena& arena_;
  Manifest& manifest_;
  Quantization quantization_;
  size_t start_;
};

}  // namespace kdtree
