// Reads slices of a checkpoint's matrices, as the rows that ops take.
#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "engine/model/tensor_source.h"

namespace kdtree {

// Rows of bytes within a tensor.
struct ByteRows {
  absl::Status Read(std::byte* out, size_t out_stride) const;

  Tensor tensor;
  size_t offset = 0;
  size_t stride = 0;
  int count = 0;
  size_t row_bytes = 0;
};

// In the RowLayout of the slice's own format. REQUIRES: it is not transposed.
absl::Status ReadRows(const StoredMatrix& stored, const Slice& slice,
                      std::byte* out, size_t out_stride);

// Decodes and rounds, and transposes if the slice says so.
absl::Status ReadRowsAsBf16(const StoredMatrix& stored, const Slice& slice,
                            std::byte* out, size_t out_stride);

}  // namespace kdtree
