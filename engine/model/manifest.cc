#include "engine/model/manifest.h"

#include <cmath>
#include <numbers>
#include <utility>

namespace kdtree {

template <typename T>
void ManifestWriter::Append(T entry) {
  manifest_.entries.push_back({std::move(entry), arena_.used() - start_});
}

const Bf16* ManifestWriter::AddRows(Mosaic mosaic, int rows,
                                    Distribution random) {
  auto* data = arena_.Take<std::byte>(rows, mosaic.layout().bytes);
  Append(MatrixEntry{data, rows, std::move(mosaic), random});
  return reinterpret_cast<Bf16*>(data);
}

Mosaic ManifestWriter::WithFormats(Mosaic mosaic) const {
  mosaic.format = quantization_.format();
  for (Mosaic::Tile& tile : mosaic.tiles) {
    tile.slice.format = quantization_.Of(tile.slice.tensor);
    if (tile.slice.format == Format::kBf16) mosaic.format = Format::kBf16;
  }
  return mosaic;
}

Matrix ManifestWriter::AddPadded(Mosaic mosaic, float gain) {
  Matrix matrix = {.rows = RoundUp(mosaic.rows, kMatrixRowUnit),
                   .cols = mosaic.cols,
                   .format = mosaic.format};
  const auto inputs = static_cast<float>(mosaic.tiles[0].slice.tensor_cols);
  matrix.data = AddRows(std::move(mosaic), matrix.rows,
                        {.deviation = gain / std::sqrt(inputs)});
  return matrix;
}

Matrix ManifestWriter::AddMatrix(Mosaic mosaic, float gain) {
  return AddPadded(WithFormats(std::move(mosaic)), gain);
}

Matrix ManifestWriter::AddBf16Matrix(Mosaic mosaic) {
  mosaic = WithFormats(std::move(mosaic));
  mosaic.format = Format::kBf16;
  return AddPadded(std::move(mosaic), /*gain=*/1);
}

Matrix ManifestWriter::AddMatrix(const Slice& slice, float gain) {
  return AddMatrix(Stack({slice}), gain);
}

MlpWeights ManifestWriter::AddMlp(const MlpSlices& slices) {
  return {.gate_up = AddMatrix(Interleave(slices.gate, slices.up)),
          .down = AddMatrix(slices.down, kResidualGain)};
}

ExpertBank ManifestWriter::AddExperts(std::string prefix, int experts,
                                      const MlpSlices& slices) {
  // The layer's first matrix speaks for all. One that differs is refused by
  // name when it is looked up.
  const std::string first = prefix + "0.";
  const Format format = quantization_.Of(first + slices.gate.tensor);
  ExpertsEntry entry = {.bank = {.experts = experts,
                                 .hidden = slices.down.height(),
                                 .width = slices.down.width(),
                                 .format = format},
                        .prefix = std::move(prefix),
                        .gate_up = Interleave(slices.gate, slices.up),
                        .down = Stack({slices.down})};
  for (Mosaic* mosaic : {&entry.gate_up, &entry.down}) {
    mosaic->format = format;
    for (Mosaic::Tile& tile : mosaic->tiles) tile.slice.format = format;
  }
  entry.bank.data =
      arena_.Take<std::byte>(experts, backend_.ExpertBytes(entry.bank));
  Append(entry);
  return entry.bank;
}

Norm ManifestWriter::AddNorm(std::string tensor, int size, float epsilon) {
  return AddNorms(Stack({Slice::OfVector(std::move(tensor), size)}), epsilon);
}

Norm ManifestWriter::AddNorms(Mosaic mosaic, float epsilon) {
  const int rows = mosaic.rows;
  const Distribution near_one = {.mean = 1, .deviation = 0.05F};
  return {AddRows(std::move(mosaic), rows, near_one), epsilon};
}

const float* ManifestWriter::AddBias(std::string tensor, int size) {
  auto* data = arena_.Take<float>(size);
  Append(BiasEntry{data, std::move(tensor), size});
  return data;
}

Rotary ManifestWriter::AddRotary(const Rope& rope) {
  std::vector<uint64_t> turns(rope.frequencies.size());
  for (size_t i = 0; i < turns.size(); ++i) {
    const double circles = rope.frequencies[i] / (2 * std::numbers::pi);
    turns[i] = static_cast<uint64_t>(std::ldexp(circles, 64));
  }
  auto* data = arena_.Take<uint64_t>(turns.size());
  Append(TableEntry{data, std::move(turns)});
  return {.turns = data, .amplitude = rope.amplitude};
}

}  // namespace kdtree
