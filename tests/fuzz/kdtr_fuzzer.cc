// The input is a KDTR file. An array that is read has as many values as its
// shape says.
#include <functional>
#include <numeric>

#include "base/check.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/refs/kdtr_io.h"

namespace kdtree {
namespace {

template <typename T>
void ReadAs(const Kdtr& kdtr, const std::string& name) {
  const absl::StatusOr<KdtrArray<T>> array = kdtr.Get<T>(name);
  if (!array.ok()) return;
  CHECK(array->values.size() == std::accumulate(array->shape.begin(),
                                                array->shape.end(), size_t{1},
                                                std::multiplies()));
}

}  // namespace

void Fuzz(std::string_view input) {
  const absl::StatusOr<Kdtr> kdtr = Kdtr::Parse(input);
  if (!kdtr.ok()) return;
  for (const char* name : {"", "a", "b"}) {
    ReadAs<uint8_t>(*kdtr, name);
    ReadAs<uint16_t>(*kdtr, name);
    ReadAs<int32_t>(*kdtr, name);
    ReadAs<float>(*kdtr, name);
    ReadAs<double>(*kdtr, name);
  }
}

}  // namespace kdtree
