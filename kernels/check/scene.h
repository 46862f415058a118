// Batches and KV pools, made on the host without the ops that normally do it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/batch.h"
#include "kernels/check/rig.h"
#include "kernels/fp8.h"

namespace kdtree::check {

// A first cell whose offset in any pool is past 2^32 elements.
inline constexpr int kFarCell = 1 << 24;

struct TreeShape {
  int position = 0;                     // Of its root.
  std::vector<int32_t> parents = {-1};  // By row.
};

// A seeded tree, both deep and bushy.
TreeShape RandomTree(int position, int rows);

struct ChunkShape {
  int position = 0;
  int tokens = 0;
};

struct Layout {
  std::vector<TreeShape> trees;
  int padding = 0;
  std::vector<ChunkShape> chunks;
  int first_cell = 0;  // No lower cell is used.
  // The last tree has the first chunk's slot, as when a prompt ends in a step.
  bool tree_ends_chunk = false;
};

// Each segment has a slot of its own, and scattered pages. Slot 0 and the
// lowest page belong to nobody, and every unused entry of the table names that
// page.
struct Scene {
  explicit Scene(const Layout& layout);

  int Cell(int slot, int position) const;
  int slots() const { return std::ssize(pages) / pages_per_slot; }
  Batch Upload(Rig& rig) const;

  std::vector<Row> rows;
  int tree_rows = 0;
  std::vector<int32_t> pages;
  int pages_per_slot = 0;
  int first_cell = 0;
  int first_scratch_cell = 0;
  int end_cell = 0;
};

// Roots and padding, for ops that need no page table. A row depends only on its
// distance from the end. The cells are below first_cell + 2 * count.
std::vector<Row> LooseRows(int count, int context, int first_cell = 0);
Batch UploadLooseRows(Rig& rig, const std::vector<Row>& rows);

// Cells [first_cell, end_cell) of a KvPool, NaN until they are written. The
// cells before them have no memory, so a pool that omits any has one layer.
class HostPool {
 public:
  // With kFp8, values are encoded on their way. A `width` of kMlaCellDim is
  // the latent cache's, and any other the drafter's.
  HostPool(int layers, int first_cell, int end_cell, int width,
           KvFormat format = KvFormat::kReal);

  // A pool of Reals with the values that this one has on a device.
  HostPool Decoded() const;

  KvFormat format() const { return format_; }
  int layers() const { return layers_; }
  const std::vector<float>& values() const { return values_; }

  std::span<float> cell(int layer, int cell);
  void Randomize(int layer, int cell);

  KvPool Upload(Rig& rig) const;
  void Download(Rig& rig, const KvPool& pool);

  // Returns the cells of `rows` in the layers from `first_layer` on, with zeros
  // for padding. Expects all other cells to be unwritten.
  std::vector<float> TakeCells(const Trial& trial, const std::vector<Row>& rows,
                               int first_layer);

 private:
  size_t Fp8Bytes() const;  // Of a cell.
  std::vector<std::byte> Encode() const;
  void Decode(const std::vector<std::byte>& bytes);

  int layers_;
  int first_cell_;
  int end_cell_;
  int width_;
  KvFormat format_;
  std::vector<float> values_;
};

}  // namespace kdtree::check
