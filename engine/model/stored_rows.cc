#include "engine/model/stored_rows.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "base/status.h"
#include "kernels/decode.h"

namespace kdtree {
namespace {

// The slice's part of a tensor that has `unit_bytes` for every `unit` columns.
ByteRows PartOf(const Tensor& tensor, const Slice& slice, int unit,
                size_t unit_bytes) {
  const auto bytes = [&](int cols) { return cols / unit * unit_bytes; };
  const size_t stride = bytes(slice.tensor_cols);
  return {.tensor = tensor,
          .offset = slice.rows.first * stride + bytes(slice.cols.first),
          .stride = stride,
          .count = slice.rows.count,
          .row_bytes = bytes(slice.cols.count)};
}

// Gives each row the scales of the blocks that it passes through.
absl::Status SpreadBlockScales(const Tensor& tensor, const Slice& slice,
                               int group, std::byte* out, size_t out_stride) {
  std::vector<float> blocks(tensor.bytes / sizeof(float));
  RETURN_IF_ERROR(tensor.Read(0, std::as_writable_bytes(std::span(blocks))));
  const size_t across = CeilDiv(slice.tensor_cols, kFp8Block);
  for (int row = 0; row < slice.rows.count; ++row) {
    const float* from = &blocks[(slice.rows.first + row) / kFp8Block * across];
    auto* to = reinterpret_cast<float*>(out + row * out_stride);
    for (int col = 0; col < slice.cols.count; col += group) {
      *to++ = from[(slice.cols.first + col) / kFp8Block];
    }
  }
  return absl::OkStatus();
}

absl::Status SpreadGain(const Tensor& tensor, int rows, std::byte* out,
                        size_t out_stride) {
  std::byte gain[sizeof(float)];
  RETURN_IF_ERROR(tensor.Read(0, gain));
  for (int row = 0; row < rows; ++row) {
    std::ranges::copy(gain, out + row * out_stride);
  }
  return absl::OkStatus();
}

}  // namespace

// Gaps between the rows are read too: a call for each row would cost more, and
// the disk gives whole pages anyway.
absl::Status ByteRows::Read(std::byte* out, size_t out_stride) const {
  if (row_bytes == stride && row_bytes == out_stride) {
    return tensor.Read(offset, {out, count * row_bytes});
  }
  constexpr size_t kScratchBytes = 512 << 10;  // Stays in a core's cache.
  const int most = std::max<size_t>(kScratchBytes / stride, 1);
  thread_local std::vector<std::byte> scratch;
  scratch.resize(std::max({scratch.size(), kScratchBytes, stride}));
  for (int first = 0; first < count; first += most) {
    const int rows = std::min(most, count - first);
    RETURN_IF_ERROR(
        tensor.Read(offset + first * stride,
                    {scratch.data(), (rows - 1) * stride + row_bytes}));
    for (int row = 0; row < rows; ++row) {
      std::memcpy(out + (first + row) * out_stride, &scratch[row * stride],
                  row_bytes);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadRows(const StoredMatrix& stored, const Slice& slice,
                      std::byte* out, size_t out_stride) {
  const RowLayout layout(slice.format, slice.cols.count);
  RETURN_IF_ERROR(PartOf(stored.codes, slice, /*unit=*/8, layout.code_bits)
                      .Read(out, out_stride));
  if (slice.format == Format::kBf16) return absl::OkStatus();

  // Leaves no padding unwritten.
  for (int row = 0; row < slice.rows.count; ++row) {
    std::memset(out + row * out_stride + layout.scales, 0,
                layout.bytes - layout.scales);
  }
  if (slice.format == Format::kFp8) {
    return SpreadBlockScales(stored.scales, slice, layout.group,
                             out + layout.scales, out_stride);
  }
  RETURN_IF_ERROR(PartOf(stored.scales, slice, layout.group, layout.scale_bytes)
                      .Read(out + layout.scales, out_stride));
  if (slice.format == Format::kInt4) return absl::OkStatus();
  return SpreadGain(stored.gain, slice.rows.count, out + layout.gain,
                    out_stride);
}

absl::Status ReadRowsAsBf16(const StoredMatrix& stored, const Slice& slice,
                            std::byte* out, size_t out_stride) {
  // The slice's own columns need not be whole groups.
  const int width = slice.tensor_cols;
  const size_t row_bytes = RowLayout(slice.format, width).bytes;
  std::vector<std::byte> rows(slice.rows.count * row_bytes);
  RETURN_IF_ERROR(
      ReadRows(stored, slice.Columns({0, width}), rows.data(), row_bytes));
  const size_t row_step = slice.transposed ? sizeof(Bf16) : out_stride;
  const size_t col_step = slice.transposed ? out_stride : sizeof(Bf16);
  std::vector<float> values(width);
  for (int row = 0; row < slice.rows.count; ++row) {
    DecodeRow(slice.format, &rows[row * row_bytes], width, values.data());
    for (int col = 0; col < slice.cols.count; ++col) {
      *reinterpret_cast<Bf16*>(out + row * row_step + col * col_step) =
          ToBf16(values[slice.cols.first + col]);
    }
  }
  return absl::OkStatus();
}

}  // namespace kdtree
