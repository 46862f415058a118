// Converts between an Fp8Cell and its kMlaCellDim values.
#pragma once

#include "kernels/fp8.h"

namespace kdtree::cpu {

// Rounds to nearest, ties to even.
Fp8Cell EncodeCell(const float* values);
void DecodeCell(const Fp8Cell& cell, float* values);

}  // namespace kdtree::cpu
