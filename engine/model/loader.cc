#include "engine/model/loader.h"

#include <algorithm>
#include <chrono>
#include <span>
#include <utility>

#include "base/status.h"
#include "engine/model/checkpoint_filler.h"
#include "engine/model/random_filler.h"
#include "spdlog/spdlog.h"

namespace kdtree {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kProgressInterval = std::chrono::seconds(5);

constexpr int kLanes = CheckpointFiller::kLanes;

struct EntryLoader {
  template <typename Entry>
  void operator()(const Entry& entry) const {
    filler.Fill(entry);
  }

  void operator()(const TableEntry& entry) const {
    backend.Copy(entry.data, entry.values.data(),
                 entry.values.size() * sizeof(uint64_t));
  }

  Backend& backend;
  Filler& filler;
};

absl::Status FillEntries(const EntryLoader& loader, const Manifest& manifest,
                         std::string_view label, const KeepPace& keep_pace) {
  Clock::time_point reported = Clock::now();
  for (const Manifest::Entry& entry : manifest.entries) {
    std::visit(loader, entry.what);
    if (!std::holds_alternative<ExpertsEntry>(entry.what)) continue;
    RETURN_IF_ERROR(loader.filler.Finish());
    if (keep_pace) RETURN_IF_ERROR(keep_pace());
    if (Clock::now() - reported < kProgressInterval) continue;
    reported = Clock::now();
    spdlog::info("loading {}: {}%", label, 100 * entry.end / manifest.bytes());
  }
  return loader.filler.Finish();
}

// The size nearest to `wanted` that suits this manifest. A row or a bias is
// never sent in parts.
size_t BufferBytes(const Manifest& manifest, size_t wanted) {
  size_t bytes = std::min(manifest.bytes() / kLanes, wanted);
  for (const Manifest::Entry& entry : manifest.entries) {
    if (const auto* matrix = std::get_if<MatrixEntry>(&entry.what)) {
      bytes = std::max<size_t>(bytes, matrix->mosaic.layout().bytes);
    } else if (const auto* experts = std::get_if<ExpertsEntry>(&entry.what)) {
      bytes = std::max<size_t>(bytes, std::max(experts->gate_up.layout().bytes,
                                               experts->down.layout().bytes));
    } else if (const auto* bias = std::get_if<BiasEntry>(&entry.what)) {
      bytes = std::max(bytes, bias->size * sizeof(float));
    }
  }
  return RoundUp(bytes, Arena::kAlignment);
}

absl::Status Fill(Backend& backend, const Manifest& manifest,
                  const std::optional<TensorSource>& source,
                  std::string_view label, size_t buffer_bytes) {
  ASSIGN_OR_RETURN(const Buffer memory,
                   backend.Allocate(StagingBytes(manifest)));
  const std::span staged(memory.get(), StagingBytes(manifest));
  if (!source) {
    RandomFiller filler(backend, staged);
    return FillEntries({backend, filler}, manifest, label, nullptr);
  }
  const size_t bytes = 2 * kLanes * BufferBytes(manifest, buffer_bytes);
  ASSIGN_OR_RETURN(const Buffer pinned, backend.AllocatePinned(bytes));
  CheckpointFiller filler(backend, *source, {pinned.get(), bytes}, staged);
  return FillEntries({backend, filler}, manifest, label, source->keep_pace);
}

}  // namespace

size_t StagingBytes(const Manifest& manifest) {
  size_t largest = 0;
  for (const Manifest::Entry& entry : manifest.entries) {
    if (const auto* experts = std::get_if<ExpertsEntry>(&entry.what)) {
      largest = std::max(largest, StoredExpertBytes(*experts));
    }
  }
  return kLanes * largest;
}

absl::Status LoadWeights(Backend& backend, const Manifest& manifest,
                         const std::optional<TensorSource>& source,
                         std::string_view label, size_t buffer_bytes) {
  spdlog::info("loading {}: {:.2f} GiB of {}weights", label,
               static_cast<double>(manifest.bytes()) / (1 << 30),
               source ? "" : "random ");
  const Clock::time_point start = Clock::now();
  RETURN_IF_ERROR(Fill(backend, manifest, source, label, buffer_bytes));
  spdlog::info("loaded {} in {:.1f} s", label,
               std::chrono::duration<double>(Clock::now() - start).count());
  return absl::OkStatus();
}

}  // namespace kdtree
