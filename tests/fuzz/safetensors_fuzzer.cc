// The input is a safetensors file. One that starts with "{" is a header, a zero
// byte and the data, and is given its length: a stated length would make most
// mutations fail at once. Every tensor of a file that opens can be read.
#include <algorithm>
#include <string>
#include <vector>

#include "base/check.h"
#include "engine/checkpoint/safetensors.h"
#include "tests/checkpoint/scratch_dir.h"
#include "tests/fuzz/fuzzer.h"

namespace kdtree {

void Fuzz(std::string_view input) {
  std::string bytes(input);
  if (const uint64_t length = bytes.find('\0');
      bytes.starts_with('{') && length != bytes.npos) {
    bytes.erase(length, 1);
    bytes.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  }
  static const ScratchDir dir;
  dir.Write("model.safetensors", bytes);
  const auto file = SafetensorsFile::Open(dir.path() / "model.safetensors");
  if (!file.ok()) return;
  for (const auto& [name, entry] : file->entries()) {
    const Tensor& tensor = entry.tensor;
    CHECK(tensor.offset + tensor.bytes <= bytes.size());
    CHECK((tensor.bytes == 0) == (std::ranges::count(entry.shape, 0) > 0));
    std::vector<std::byte> data(tensor.bytes);
    CHECK(tensor.Read(0, data).ok());
  }
}

}  // namespace kdtree
