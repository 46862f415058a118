// What each format's codes mean.
#pragma once

#include <cstddef>

#include "kernels/format.h"

namespace kdtree {

// Writes the `cols` weights of a row, on the host. `cols` is a multiple of 32.
// E4M3's code for NaN, which no sound checkpoint holds, is read as 480.
void DecodeRow(Format format, const std::byte* row, int cols, float* out);

}  // namespace kdtree
