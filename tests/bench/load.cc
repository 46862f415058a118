#include "tests/bench/load.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/file.h"
#include "base/mapped_file.h"
#include "base/parallel.h"
#include "engine/model/kimi.h"
#include "engine/model/loader.h"
#include "tests/bench/fake_checkpoint.h"
#include "tests/bench/k26.h"
#include "tests/checkpoint/scratch_dir.h"

namespace kdtree {
namespace {

namespace fs = std::filesystem;
using Files = std::vector<std::unique_ptr<File>>;

constexpr char kPrefix[] = "language_model.";
constexpr double kGigabyte = 1e9;

Manifest Describe(const Backend& backend, int layers, Shard shard,
                  std::byte* memory) {
  TargetConfig config = K26Target();
  config.num_hidden_layers = layers;
  Arena arena(memory);
  Manifest manifest;
  ManifestWriter writer(backend, arena, manifest, config.quantization);
  DescribeKimi(config, shard, writer);
  return manifest;
}

size_t TotalBytes(const Files& files) {
  size_t bytes = 0;
  for (const auto& file : files) bytes += file->size();
  return bytes;
}

// With `cold`, first asks the kernel to forget the files. Returns the share of
// their pages that is in the page cache.
absl::StatusOr<double> PrepareCache(const Files& files, bool cold) {
  size_t pages = 0;
  size_t cached = 0;
  for (const auto& file : files) {
    if (cold) {
      fdatasync(file->descriptor());
      posix_fadvise(file->descriptor(), 0, 0, POSIX_FADV_DONTNEED);
    }
    ASSIGN_OR_RETURN(const MappedFile mapped, MappedFile::Open(file->path()));
    std::vector<unsigned char> flags(
        CeilDiv<size_t>(file->size(), getpagesize()));
    if (mincore(const_cast<char*>(mapped.contents().data()), file->size(),
                flags.data()) != 0) {
      return absl::ErrnoToStatus(errno, "mincore");
    }
    pages += flags.size();
    cached += std::ranges::count_if(flags, [](int flag) { return flag & 1; });
  }
  return static_cast<double>(cached) / pages;
}

// The speed to match, with none of the loader's code. Each thread reads into
// one pinned buffer while its other one is copied. Pinning is not timed.
absl::StatusOr<double> TimePlainCopy(Backend& backend, const Files& files) {
  constexpr int kThreads = 16;
  constexpr size_t kBlockBytes = 8 << 20;
  std::vector<std::pair<const File*, size_t>> blocks;
  for (const auto& file : files) {
    for (size_t offset = 0; offset < file->size(); offset += kBlockBytes) {
      blocks.emplace_back(file.get(), offset);
    }
  }
  ASSIGN_OR_RETURN(const Buffer device, backend.Allocate(kBlockBytes));
  ASSIGN_OR_RETURN(const Buffer pinned,
                   backend.AllocatePinned(2 * kThreads * kBlockBytes));
  std::mutex mutex;
  absl::Status status;
  std::atomic<size_t> next = 0;
  Stopwatch stopwatch;
  ParallelFor(kThreads, kThreads, [&](size_t thread) {
    for (size_t turn = 0, i; (i = next++) < blocks.size(); turn ^= 1) {
      const auto [file, offset] = blocks[i];
      const std::span buffer(pinned.get() + (2 * thread + turn) * kBlockBytes,
                             std::min(kBlockBytes, file->size() - offset));
      const absl::Status read = file->Read(offset, buffer);
      const std::lock_guard lock(mutex);
      status.Update(read);
      const Backend::Mark earlier_copies = backend.PlaceMark();
      backend.Copy(device.get(), buffer.data(), buffer.size());
      status.Update(backend.Wait(earlier_copies));
    }
  });
  status.Update(backend.Finish());
  RETURN_IF_ERROR(status);
  return stopwatch.Lap();
}

// From opening the checkpoint until the last expert is packed.
absl::StatusOr<double> TimeLoad(Backend& backend, const fs::path& dir,
                                const Manifest& manifest) {
  Stopwatch stopwatch;
  ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(dir));
  const TensorSource source = {&checkpoint, kPrefix};
  RETURN_IF_ERROR(source.Check(manifest));
  RETURN_IF_ERROR(LoadWeights(backend, manifest, source, "the model"));
  return stopwatch.Lap();
}

double PeakResidentBytes() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return 1024.0 * usage.ru_maxrss;
}

}  // namespace

Results Load(Backend& backend, const LoadOptions& options) {
  const ScratchDir dir(options.dir);
  const Manifest whole = Describe(backend, options.layers, {}, nullptr);
  ASSIGN_OR_RETURN(const Buffer memory, backend.Allocate(whole.bytes()));
  ASSIGN_OR_RETURN(
      const std::vector<fs::path> paths,
      WriteFakeCheckpoint(whole, kPrefix, Contents::kNoise, dir.path()));
  Files files;
  for (const fs::path& path : paths) {
    ASSIGN_OR_RETURN(files.emplace_back(), File::Open(path));
  }
  // The first read of fresh pages is slower, which would favor the load.
  if (!options.cold) RETURN_IF_ERROR(TimePlainCopy(backend, files).status());

  std::vector<Figures> results;
  for (const Shard shard : {Shard{}, Shard{}, Shard{}, kRankOfEight}) {
    const Manifest manifest =
        Describe(backend, options.layers, shard, memory.get());
    RETURN_IF_ERROR(PrepareCache(files, options.cold).status());
    ASSIGN_OR_RETURN(const double plain, TimePlainCopy(backend, files));
    ASSIGN_OR_RETURN(const double cached, PrepareCache(files, options.cold));
    ASSIGN_OR_RETURN(const double load,
                     TimeLoad(backend, dir.path(), manifest));
    results.push_back({{"ranks", shard.ranks},
                       {"files_gb", TotalBytes(files) / kGigabyte},
                       {"rank_gb", manifest.bytes() / kGigabyte},
                       {"page_cache_share", cached},
                       {"plain_copy_s", plain},
                       {"load_s", load},
                       {"speed_ratio", plain / load},
                       {"peak_resident_gb", PeakResidentBytes() / kGigabyte}});
  }
  return results;
}

Results LoadPlan(Backend& backend, const LoadPlanOptions& options) {
  const ScratchDir dir;
  RETURN_IF_ERROR(
      WriteFakeCheckpoint(Describe(backend, options.layers, {}, nullptr),
                          kPrefix, Contents::kHoles, dir.path())
          .status());
  Stopwatch stopwatch;
  ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(dir.path()));
  const double open = stopwatch.Lap();
  RETURN_IF_ERROR(
      TensorSource({&checkpoint, kPrefix})
          .Check(Describe(backend, options.layers, kRankOfEight, nullptr)));
  const double find = stopwatch.Lap();
  return std::vector<Figures>{
      {{"tensors", checkpoint.size()},
       {"open_s", open},
       {"find_s", find},
       {"total_s", open + find},
       {"peak_resident_gb", PeakResidentBytes() / kGigabyte}}};
}

}  // namespace kdtree
