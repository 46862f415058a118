// The tensors of a checkpoint that the model does not use.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "engine/model/tensor_source.h"

namespace kdtree {

// "335 unused tensors: 6 of mm_projector, 329 of vision_tower", or nothing if
// there are none. Refuses one that would change a matrix which is used, such as
// a bias or a zero point.
absl::StatusOr<std::string> DescribeSkipped(const TensorSource& source,
                                            const Manifest& manifest);

}  // namespace kdtree
