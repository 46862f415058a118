// What the fuzz targets share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "engine/text/utf8.h"

namespace kdtree {

// Each target defines this. It CHECKs what must hold for any input.
void Fuzz(std::string_view input);

inline bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const Utf8Sequence next = FirstSequence(text);
    if (next.kind != Utf8Sequence::Kind::kCharacter) return false;
    text.remove_prefix(next.size);
  }
  return true;
}

}  // namespace kdtree

// NOLINTNEXTLINE(misc-definitions-in-headers): a target is one source file.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kdtree::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
