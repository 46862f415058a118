#include "engine/model/checkpoint_filler.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>

#include "base/parallel.h"
#include "base/status.h"
#include "engine/model/stored_rows.h"

namespace kdtree {
namespace {

// The part of a tile that lies in `band`, with its row counted from there.
Mosaic::Tile Crop(Mosaic::Tile tile, Range band) {
  const auto rows_above = [&](int row) {
    return std::min(CeilDiv(std::max(row - tile.row, 0), tile.row_step),
                    tile.slice.height());
  };
  const int first = rows_above(band.first);
  const int end = rows_above(band.first + band.count);
  Range& kept = tile.slice.transposed ? tile.slice.cols : tile.slice.rows;
  kept = {kept.first + first, end - first};
  tile.row += first * tile.row_step - band.first;
  return tile;
}

// Writes some rows of the matrix at `data`. Those past the mosaic's are zero.
absl::Status LoadBand(const TensorSource& source, const Mosaic& mosaic,
                      std::byte* data, Range band, Lane& lane) {
  const size_t row_bytes = mosaic.layout().bytes;
  ASSIGN_OR_RETURN(
      std::byte* const out,
      lane.Reserve(data + band.first * row_bytes, band.count * row_bytes));
  const int tiled_rows = std::clamp(mosaic.rows - band.first, 0, band.count);
  std::memset(out + tiled_rows * row_bytes, 0,
              (band.count - tiled_rows) * row_bytes);
  for (const Mosaic::Tile& whole : mosaic.tiles) {
    const auto [slice, row, col, row_step] = Crop(whole, band);
    if (slice.height() == 0) continue;
    ASSIGN_OR_RETURN(const StoredMatrix stored, source.FindMatrix(slice));
    const bool as_stored = slice.format == mosaic.format && !slice.transposed;
    const auto read = as_stored ? ReadRows : ReadRowsAsBf16;
    RETURN_IF_ERROR(read(stored, slice,
                         out + row * row_bytes + col * sizeof(Bf16),
                         row_step * row_bytes));
  }
  return absl::OkStatus();
}

absl::Status LoadBias(const TensorSource& source, const BiasEntry& entry,
                      Lane& lane) {
  ASSIGN_OR_RETURN(const Tensor tensor, source.FindBias(entry));
  const size_t bytes = entry.size * sizeof(float);
  ASSIGN_OR_RETURN(std::byte* const out, lane.Reserve(entry.data, bytes));
  // A BF16 is the last two bytes of a float.
  const size_t stored = tensor.bytes / entry.size;
  std::memset(out, 0, bytes);
  const ByteRows values = {.tensor = tensor,
                           .stride = stored,
                           .count = entry.size,
                           .row_bytes = stored};
  RETURN_IF_ERROR(values.Read(out + sizeof(float) - stored, sizeof(float)));
  return lane.Send();
}

absl::Status StageMatrix(const TensorSource& source, const Mosaic& mosaic,
                         std::byte* data, Lane& lane) {
  // Bands of a quarter of a buffer leave little of it unused.
  const int most =
      std::max<size_t>(lane.capacity() / 4 / mosaic.layout().bytes, 1);
  for (int first = 0; first < mosaic.rows; first += most) {
    RETURN_IF_ERROR(LoadBand(source, mosaic, data,
                             {first, std::min(most, mosaic.rows - first)},
                             lane));
  }
  for (const Mosaic::Tile& tile : mosaic.tiles) {
    ASSIGN_OR_RETURN(const StoredMatrix stored, source.FindMatrix(tile.slice));
    RETURN_IF_ERROR(stored.CheckStatedShape(tile.slice));
  }
  return absl::OkStatus();
}

absl::Status LoadExpert(const TensorSource& model, const StagedExperts& staged,
                        Lane& lane) {
  const ExpertsEntry& entry = *staged.entry;
  const TensorSource source =
      model.Within(entry.PrefixOf(staged.experts.first));
  RETURN_IF_ERROR(StageMatrix(source, entry.gate_up, staged.gate_up(), lane));
  RETURN_IF_ERROR(StageMatrix(source, entry.down, staged.down(), lane));
  return lane.Send([&](Ops& ops) { staged.Pack(ops); });
}

}  // namespace

void CheckpointFiller::Fill(const MatrixEntry& entry) {
  const size_t capacity = pinned_.size() / kLanes / 2;
  const int most = capacity / entry.mosaic.layout().bytes;
  for (int first = 0; first < entry.rows; first += most) {
    const Range band = {first, std::min(most, entry.rows - first)};
    jobs_.emplace_back([this, &entry, band](Lane& lane, std::byte*) {
      RETURN_IF_ERROR(LoadBand(source_, entry.mosaic, entry.data, band, lane));
      return lane.Send();
    });
  }
}

void CheckpointFiller::Fill(const BiasEntry& entry) {
  jobs_.emplace_back([this, &entry](Lane& lane, std::byte*) {
    return LoadBias(source_, entry, lane);
  });
}

void CheckpointFiller::Fill(const ExpertsEntry& entry) {
  for (int expert = 0; expert < entry.bank.experts; ++expert) {
    jobs_.emplace_back([this, &entry, expert](Lane& lane, std::byte* staged) {
      return LoadExpert(source_, {&entry, {expert, 1}, staged}, lane);
    });
  }
}

absl::Status CheckpointFiller::Finish() {
  const auto part = [](std::span<std::byte> whole, size_t i) {
    return whole.subspan(whole.size() / kLanes * i, whole.size() / kLanes);
  };
  std::mutex queue;
  std::atomic<size_t> next = 0;
  std::vector<absl::Status> results(std::min<size_t>(kLanes, jobs_.size()));
  ParallelFor(results.size(), kLanes, [&](size_t i) {
    Lane lane(backend_, queue, part(pinned_, i));
    for (size_t job = next++; job < jobs_.size(); job = next++) {
      results[i] = jobs_[job](lane, part(staged_, i).data());
      if (!results[i].ok()) next = jobs_.size();  // Stops every lane.
    }
  });
  jobs_.clear();
  absl::Status status = backend_.Finish();
  for (const absl::Status& result : results) status.Update(result);
  return status;
}

}  // namespace kdtree
