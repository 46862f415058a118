#include "engine/model/random_filler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "kernels/random_weights.h"

namespace kdtree {
namespace {

uint64_t SeedOf(const std::string& prefix, const Slice& slice) {
  return std::hash<std::string>()(absl::StrCat(
      prefix, slice.tensor, " ", slice.rows.first, " ", slice.cols.first));
}

}  // namespace

void RandomFiller::Fill(const MatrixEntry& entry) {
  const Mosaic& mosaic = entry.mosaic;
  FillRandomParams params = RandomWeights(
      {reinterpret_cast<Bf16*>(entry.data), entry.rows, mosaic.cols,
       mosaic.format},
      entry.rows, SeedOf("", mosaic.tiles[0].slice), entry.random.deviation);
  params.center = entry.random.mean;
  backend_.FillRandom(params);
}

void RandomFiller::Fill(const BiasEntry& entry) {
  // Two BF16 values make a float that is close to the second. The bias is well
  // below the gaps between the best scores, so it favours no expert.
  backend_.FillRandom({.kind = FillRandomParams::Kind::kUniform,
                       .out = entry.data,
                       .count = size_t{2} * entry.size,
                       .seed = std::hash<std::string>()(entry.tensor),
                       .radius = 1e-4F * std::numbers::sqrt3_v<float>});
}

void RandomFiller::FillExperts(const StagedExperts& staged) {
  const ExpertsEntry& entry = *staged.entry;
  const auto fill = [&](const Matrix& stack, const Mosaic& one, float gain) {
    const Slice& slice = one.tiles[0].slice;
    backend_.FillRandom(RandomWeights(
        stack, one.rows, SeedOf(entry.PrefixOf(staged.experts.first), slice),
        gain / std::sqrt(static_cast<float>(slice.tensor_cols))));
  };
  fill(staged.weights().gate_up, entry.gate_up, /*gain=*/1);
  fill(staged.weights().down, entry.down, kResidualGain);
}

void RandomFiller::Fill(const ExpertsEntry& entry) {
  const int most = staged_.size() / StoredExpertBytes(entry);
  for (int first = 0; first < entry.bank.experts; first += most) {
    const StagedExperts staged = {
        .entry = &entry,
        .experts = {first, std::min(most, entry.bank.experts - first)},
        .memory = staged_.data()};
    FillExperts(staged);
    staged.Pack(backend_);
  }
}

}  // namespace kdtree
