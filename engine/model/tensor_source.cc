#include "engine/model/tensor_source.h"

#include <array>
#include <span>

#include "absl/strings/str_format.h"
#include "base/status.h"

namespace kdtree {
namespace {

using Pair = std::array<int64_t, 2>;

template <typename Integer>
absl::StatusOr<Pair> ReadPair(const Tensor& tensor) {
  Integer pair[2];
  RETURN_IF_ERROR(tensor.Read(0, std::as_writable_bytes(std::span(pair))));
  return Pair{pair[0], pair[1]};
}

absl::Status FindAll(const TensorSource& source, const Mosaic& mosaic) {
  for (const Mosaic::Tile& tile : mosaic.tiles) {
    RETURN_IF_ERROR(source.FindMatrix(tile.slice).status());
  }
  return absl::OkStatus();
}

struct EntryChecker {
  absl::Status operator()(const MatrixEntry& entry) const {
    return FindAll(source, entry.mosaic);
  }

  absl::Status operator()(const BiasEntry& entry) const {
    return source.FindBias(entry).status();
  }

  absl::Status operator()(const ExpertsEntry& entry) const {
    for (int expert = 0; expert < entry.bank.experts; ++expert) {
      const TensorSource within = source.Within(entry.PrefixOf(expert));
      RETURN_IF_ERROR(FindAll(within, entry.gate_up));
      RETURN_IF_ERROR(FindAll(within, entry.down));
    }
    return absl::OkStatus();
  }

  absl::Status operator()(const TableEntry&) const { return absl::OkStatus(); }

  const TensorSource& source;
};

}  // namespace

absl::Status StoredMatrix::CheckStatedShape(const Slice& slice) const {
  if (shape.file == nullptr) return absl::OkStatus();
  const auto read =
      shape.dtype == DType::kI32 ? ReadPair<int32_t> : ReadPair<int64_t>;
  ASSIGN_OR_RETURN(const Pair stated, read(shape));
  if (stated == Pair{slice.tensor_rows, slice.tensor_cols})
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s: tensor %s_shape holds [%d, %d], but the config calls for [%d, %d]",
      shape.file->path().string(), name, stated[0], stated[1],
      slice.tensor_rows, slice.tensor_cols));
}

std::vector<StoredPart> StoredParts(const Slice& slice) {
  using enum DType;
  constexpr auto kCodes = &StoredMatrix::codes;
  constexpr auto kScales = &StoredMatrix::scales;
  const int rows = slice.tensor_rows;
  const int cols = slice.tensor_cols;
  switch (slice.format) {
    case Format::kFp8:
      return {{kCodes, "", {kF8E4M3}, {rows, cols}},
              {kScales,
               "_scale_inv",
               {kF32},
               {CeilDiv(rows, kFp8Block), CeilDiv(cols, kFp8Block)}}};
    case Format::kNvfp4:
      return {{kCodes, "", {kU8}, {rows, cols / 2}},
              {kScales, "_scale", {kF8E4M3}, {rows, cols / kNvfp4Group}},
              {&StoredMatrix::gain, "_scale_2", {kF32}, {}}};
    case Format::kInt4:
      return {{kCodes, "_packed", {kI32}, {rows, cols / 8}},
              {kScales, "_scale", {kBf16}, {rows, cols / kInt4Group}},
              {&StoredMatrix::shape, "_shape", {kI32, kI64}, {2}}};
    case Format::kBf16:
      break;
  }
  if (rows == 0) return {{kCodes, "", {kBf16}, {cols}}};
  return {{kCodes, "", {kBf16}, {rows, cols}}};
}

absl::StatusOr<StoredMatrix> TensorSource::FindMatrix(
    const Slice& slice) const {
  StoredMatrix matrix = {.name = prefix + slice.tensor};
  for (const auto& [role, ending, types, shape] : StoredParts(slice)) {
    ASSIGN_OR_RETURN(matrix.*role,
                     checkpoint->Find(matrix.name + ending, types, shape));
  }
  return matrix;
}

absl::StatusOr<Tensor> TensorSource::FindBias(const BiasEntry& entry) const {
  return checkpoint->Find(prefix + entry.tensor, {DType::kF32, DType::kBf16},
                          {entry.size});
}

absl::Status TensorSource::Check(const Manifest& manifest) const {
  for (const Manifest::Entry& entry : manifest.entries) {
    RETURN_IF_ERROR(std::visit(EntryChecker{*this}, entry.what));
  }
  return absl::OkStatus();
}

}  // namespace kdtree
