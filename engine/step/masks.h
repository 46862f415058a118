// Which tokens each tree row of a step may choose.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/ops.h"

namespace kdtree {

// The words of a mask that cover some of the vocabulary. Bit t % 32 of word
// t / 32 stands for token t.
struct WordRange {
  static WordRange Covering(int first_token, int tokens) {
    const int first = first_token / 32;
    return {first, CeilDiv(first_token + tokens, 32) - first};
  }

  // For masks on the device that hold only these words. They lie late in a
  // rank's memory, so where their word 0 would be is inside it too.
  TokenMasks At(const uint32_t* bits) const { return {bits - first, count}; }

  int32_t first = 0;
  int32_t count = 0;
};

// Most rows share a mask, so each is listed once.
struct StepMasks {
  static constexpr int32_t kFree = -1;

  // REQUIRES: `part` is within `words`.
  StepMasks Slice(WordRange part) const;

  // Writes `part` of each row's mask, end to end, and returns the bytes.
  size_t Spread(WordRange part, uint32_t* out) const;

  WordRange words;
  std::vector<uint32_t> bits;   // [masks, words.count].
  std::vector<int32_t> by_row;  // A mask's index, or kFree. Without padding.
};

}  // namespace kdtree
