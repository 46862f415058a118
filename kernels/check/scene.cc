#include "kernels/check/scene.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "kernels/check/compare.h"
#include "kernels/cpu/fp8_cell.h"
#include "kernels/noise.h"

namespace kdtree::check {
namespace {

// Gives slot `lengths.size() - i` pages for lengths[i] tokens.
void GrantPages(const std::vector<int>& lengths, Scene& scene) {
  int count = 0;
  for (const int length : lengths) count += CeilDiv(length, kPageTokens);
  const int unowned = scene.first_cell / kPageTokens;
  std::vector<int> free(count);
  std::iota(free.begin(), free.end(), unowned + 1);
  std::ranges::shuffle(free, std::mt19937(count));

  scene.first_scratch_cell = (unowned + 1 + count) * kPageTokens;
  scene.pages_per_slot = CeilDiv(std::ranges::max(lengths), kPageTokens);
  scene.pages.assign((lengths.size() + 1) * scene.pages_per_slot, unowned);
  for (size_t i = 0; i < lengths.size(); ++i) {
    for (int page = 0; page < CeilDiv(lengths[i], kPageTokens); ++page) {
      scene.pages[(lengths.size() - i) * scene.pages_per_slot + page] =
          free[--count];
    }
  }
}

void AppendTree(const TreeShape& tree, int stream, int slot, Scene& scene) {
  const int first = std::ssize(scene.rows);
  const int size = std::ssize(tree.parents);
  scene.rows.push_back({.token = first,
                        .position = tree.position,
                        .slot = slot,
                        .cell = scene.Cell(slot, tree.position),
                        .stream = stream,
                        .segment_rows = size});
  for (int index = 1; index < size; ++index) {
    Row row = scene.rows[first + tree.parents[index]];
    row.token = first + index;
    row.position += 1;
    row.cell = scene.first_scratch_cell + first + index;
    row.index = index;
    row.path[++row.depth] = index;
    scene.rows.push_back(row);
  }
}

// These two take each Coded of a pool in turn.
template <typename Coded>
void EncodeAll(Coded (*encode)(const float*), const std::vector<float>& values,
               std::byte* bytes) {
  for (size_t i = 0; i < values.size(); i += sizeof(Coded::codes)) {
    const Coded coded = encode(&values[i]);
    bytes = std::ranges::copy(std::as_bytes(std::span(&coded, 1)), bytes).out;
  }
}

template <typename Coded>
void DecodeAll(void (*decode)(const Coded&, float*), const std::byte* bytes,
               std::vector<float>& values) {
  for (size_t i = 0; i < values.size(); i += sizeof(Coded::codes)) {
    Coded coded;
    std::memcpy(&coded, bytes, sizeof coded);
    decode(coded, &values[i]);
    bytes += sizeof coded;
  }
}

}  // namespace

TreeShape RandomTree(int position, int rows) {
  std::mt19937 random(position + rows);
  TreeShape tree = {.position = position};
  std::vector<int> depths = {0};
  for (int row = 1; row < rows; ++row) {
    int parent = row - 1;
    while (depths[parent] == kMaxTreeDepth || random() % 3 == 0) {
      parent = random() % row;
    }
    tree.parents.push_back(parent);
    depths.push_back(depths[parent] + 1);
  }
  return tree;
}

Scene::Scene(const Layout& layout) : first_cell(layout.first_cell) {
  std::vector<int> lengths;
  lengths.reserve(layout.trees.size() + layout.chunks.size());
  for (const TreeShape& tree : layout.trees) {
    lengths.push_back(tree.position + kBlockSize);
  }
  for (const ChunkShape& chunk : layout.chunks) {
    lengths.push_back(chunk.position + chunk.tokens);
  }
  GrantPages(lengths, *this);

  int slot = std::ssize(lengths);
  for (int stream = 0; stream < std::ssize(layout.trees); ++stream) {
    AppendTree(layout.trees[stream], stream, slot--, *this);
  }
  rows.resize(rows.size() + layout.padding);
  tree_rows = std::ssize(rows);
  end_cell = first_scratch_cell + tree_rows;
  if (layout.tree_ends_chunk) ++slot;
  for (const auto [position, tokens] : layout.chunks) {
    for (int index = 0; index < tokens; ++index) {
      rows.push_back({.token = static_cast<int32_t>(rows.size()),
                      .position = position + index,
                      .slot = slot,
                      .cell = Cell(slot, position + index),
                      .index = index,
                      .segment_rows = tokens});
    }
    --slot;
  }
}

int Scene::Cell(int slot, int position) const {
  return pages[slot * pages_per_slot + position / kPageTokens] * kPageTokens +
         position % kPageTokens;
}

Batch Scene::Upload(Rig& rig) const {
  return {.rows = rig.Upload(rows),
          .size = static_cast<int>(rows.size()),
          .tree_rows = tree_rows,
          .plain = std::ranges::all_of(
              rows, [](const Row& row) { return row.index == 0; }),
          .page_table = {rig.Upload(pages), pages_per_slot}};
}

std::vector<Row> LooseRows(int count, int context, int first_cell) {
  std::vector<Row> rows(count);
  for (int i = 0; i < count; ++i) {
    const int from_end = count - 1 - i;
    if (from_end % 7 == 5) continue;
    rows[i] = {.token = from_end,
               .position = static_cast<int>(RandomBits(0, from_end) % context),
               .slot = i,
               .cell = first_cell + 2 * from_end + 1,
               .stream = i,
               .segment_rows = 1};
  }
  return rows;
}

Batch UploadLooseRows(Rig& rig, const std::vector<Row>& rows) {
  const int size = std::ssize(rows);
  return {.rows = rig.Upload(rows), .size = size, .tree_rows = size};
}

HostPool::HostPool(int layers, int first_cell, int end_cell, int width,
                   KvFormat format)
    : layers_(first_cell == 0 ? layers : 1),
      first_cell_(first_cell),
      end_cell_(end_cell),
      width_(width),
      format_(format),
      values_(int64_t{layers_} * (end_cell - first_cell) * width, kNan) {}

std::span<float> HostPool::cell(int layer, int cell) {
  const int64_t index = int64_t{layer} * end_cell_ + cell - first_cell_;
  return std::span(values_).subspan(index * width_, width_);
}

void HostPool::Randomize(int layer, int cell) {
  const uint64_t seed = (uint64_t{1} + layer) << 32 | cell;
  std::ranges::copy(RandomValues(width_, seed),
                    this->cell(layer, cell).begin());
}

HostPool HostPool::Decoded() const {
  HostPool decoded = *this;
  if (format_ == KvFormat::kFp8) decoded.Decode(Encode());
  decoded.format_ = KvFormat::kReal;
  return decoded;
}

size_t HostPool::Fp8Bytes() const {
  return width_ == kMlaCellDim ? sizeof(Fp8Cell)
                               : width_ / (2 * kHeadDim) * sizeof(Fp8Head);
}

std::vector<std::byte> HostPool::Encode() const {
  std::vector<std::byte> bytes(values_.size() / width_ * Fp8Bytes());
  width_ == kMlaCellDim ? EncodeAll(cpu::EncodeCell, values_, bytes.data())
                        : EncodeAll(cpu::EncodeHead, values_, bytes.data());
  return bytes;
}

void HostPool::Decode(const std::vector<std::byte>& bytes) {
  width_ == kMlaCellDim ? DecodeAll(cpu::DecodeCell, bytes.data(), values_)
                        : DecodeAll(cpu::DecodeHead, bytes.data(), values_);
}

KvPool HostPool::Upload(Rig& rig) const {
  const bool fp8 = format_ == KvFormat::kFp8;
  const int width =
      fp8 ? static_cast<int>(Fp8Bytes() / rig.backend().real_size()) : width_;
  Real* data = fp8 ? reinterpret_cast<Real*>(rig.Upload(Encode()))
                   : rig.UploadReals(values_);
  return {rig.Advance(data, -int64_t{first_cell_} * width), layers_, end_cell_,
          width, format_};
}

void HostPool::Download(Rig& rig, const KvPool& pool) {
  const Real* data = rig.Advance(pool.data, pool.Offset(0, first_cell_));
  if (format_ == KvFormat::kFp8) {
    Decode(rig.Download(reinterpret_cast<const std::byte*>(data),
                        values_.size() / width_ * Fp8Bytes()));
  } else {
    values_ = rig.DownloadReals(data, values_.size());
  }
}

std::vector<float> HostPool::TakeCells(const Trial& trial,
                                       const std::vector<Row>& rows,
                                       int first_layer) {
  std::vector<float> taken;
  for (const Row& row : rows) {
    for (int layer = first_layer; layer < layers_; ++layer) {
      taken.resize(taken.size() + width_);
      if (row.is_padding()) continue;
      std::ranges::copy(cell(layer, row.cell), taken.end() - width_);
      std::ranges::fill(cell(layer, row.cell), kNan);
    }
  }
  trial.About("cells that no row owns")
      .Expect(AllSame(values_, std::vector(values_.size(), kNan), width_));
  return taken;
}

}  // namespace kdtree::check
