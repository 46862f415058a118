#include "engine/step/masks.h"

#include <algorithm>

namespace kdtree {

StepMasks StepMasks::Slice(WordRange part) const {
  StepMasks slice = {.words = part, .by_row = by_row};
  for (size_t start = 0; start < bits.size(); start += words.count) {
    const uint32_t* first = &bits[start + part.first - words.first];
    slice.bits.insert(slice.bits.end(), first, first + part.count);
  }
  return slice;
}

size_t StepMasks::Spread(WordRange part, uint32_t* out) const {
  for (const int64_t mask : by_row) {
    out =
        mask == kFree
            ? std::fill_n(out, part.count, ~0U)
            : std::copy_n(&bits[mask * words.count + part.first - words.first],
                          part.count, out);
  }
  return by_row.size() * part.count * sizeof(uint32_t);
}

}  // namespace kdtree
