// The words in which a model says how its arrays are cut from a checkpoint.
#pragma once

#include <string>
#include <vector>

#include "engine/model/shard.h"
#include "kernels/format.h"

namespace kdtree {

// A rectangle of a tensor.
struct Slice {
  static Slice OfMatrix(std::string tensor, int rows, int cols);
  static Slice OfVector(std::string tensor, int size);  // As a single row.

  // Ranges are within the whole tensor, before any transposition.
  Slice Rows(Range range) const;
  Slice Columns(Range range) const;
  Slice Transposed() const;

  int height() const { return transposed ? cols.count : rows.count; }
  int width() const { return transposed ? rows.count : cols.count; }

  std::string tensor;
  int tensor_rows = 0;  // 0 for a vector.
  int tensor_cols = 0;
  Range rows;
  Range cols;
  bool transposed = false;
  Format format = Format::kBf16;  // In the checkpoint.
};

// A matrix that is tiled with slices.
struct Mosaic {
  // Row i of the slice starts at (row + i * row_step, col).
  struct Tile {
    Slice slice;
    int row = 0;
    int col = 0;
    int row_step = 1;
  };

  RowLayout layout() const { return {format, cols}; }

  std::vector<Tile> tiles;
  int rows = 0;
  int cols = 0;
  // On the device: either that of all its slices, or BF16.
  Format format = Format::kBf16;
};

Mosaic Stack(const std::vector<Slice>& top_to_bottom);
Mosaic SideBySide(const std::vector<Slice>& left_to_right);
Mosaic Interleave(const Slice& even_rows, const Slice& odd_rows);

// One rank's part of a gated MLP.
struct MlpSlices {
  Slice gate;
  Slice up;
  Slice down;
};

MlpSlices SliceMlp(const std::string& prefix, int hidden, int width,
                   Shard shard);

}  // namespace kdtree
