// Converts between an Fp8Cell or an Fp8Head and a value for each code.
#pragma once

#include "kernels/fp8.h"

namespace kdtree::cpu {

// Rounds to nearest, ties to even.
Fp8Cell EncodeCell(const float* values);
void DecodeCell(const Fp8Cell& cell, float* values);

Fp8Head EncodeHead(const float* values);
void DecodeHead(const Fp8Head& head, float* values);

}  // namespace kdtree::cpu
