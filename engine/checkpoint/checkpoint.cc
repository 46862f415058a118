#include "engine/checkpoint/checkpoint.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/json.h"
#include "base/parallel.h"
#include "base/status.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr char kIndexName[] = "model.safetensors.index.json";
constexpr char kSingleName[] = "model.safetensors";

// Judges the name alone: in a Hugging Face cache every file is a link that
// leads out of the folder.
bool StaysInFolder(const std::string& name) {
  const fs::path path = name;
  return !name.empty() && name.find('\0') == std::string::npos &&
         path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

struct Index {
  std::vector<fs::path> shards;
  absl::flat_hash_map<std::string, int> shard_of;
};

absl::StatusOr<Index> ReadIndex(const fs::path& path) {
  ASSIGN_OR_RETURN(const Json json, ReadJsonObject(path));
  const auto weight_map = json.find("weight_map");
  if (weight_map == json.end() || !weight_map->is_object()) {
    return absl::InvalidArgumentError(path.string() + ": has no weight_map");
  }
  Index index;
  index.shard_of.reserve(weight_map->size());
  absl::flat_hash_map<std::string, int> shard_named;
  for (const auto& entry : weight_map->items()) {
    const auto invalid = [&] {
      return absl::InvalidArgumentError(absl::StrCat(
          path.string(), ": tensor ", Excerpt(entry.key()), " is in ",
          Excerpt(entry.value()), ", which is not a file in the folder"));
    };
    if (!entry.value().is_string()) return invalid();
    const auto& name = entry.value().get_ref<const std::string&>();
    const auto [shard, is_new] =
        shard_named.try_emplace(name, index.shards.size());
    if (is_new) {
      if (!StaysInFolder(name)) return invalid();
      index.shards.push_back(path.parent_path() / name);
    }
    index.shard_of[entry.key()] = shard->second;
  }
  return index;
}

absl::StatusOr<std::vector<SafetensorsFile>> OpenInParallel(
    const std::vector<fs::path>& paths) {
  // More than a small machine has cores: a cold header is mostly a wait.
  constexpr int kThreads = 16;
  std::vector<absl::StatusOr<SafetensorsFile>> opened(paths.size());
  ParallelFor(paths.size(), kThreads,
              [&](size_t i) { opened[i] = SafetensorsFile::Open(paths[i]); });

  std::vector<SafetensorsFile> files;
  for (absl::StatusOr<SafetensorsFile>& file : opened) {
    if (!file.ok()) return file.status();
    files.push_back(*std::move(file));
  }
  return files;
}

// Writers differ on whether a scalar is [] or [1].
bool SameShape(absl::Span<const int64_t> found,
               absl::Span<const int64_t> wanted) {
  return std::ranges::equal(found, wanted) ||
         (wanted.empty() && found.size() == 1 && found[0] == 1);
}

// "I32 or I64 [2]"
std::string Describe(absl::Span<const DType> dtypes,
                     absl::Span<const int64_t> shape) {
  const auto append_name = [](std::string* out, DType dtype) {
    out->append(DTypeName(dtype));
  };
  return absl::StrCat(absl::StrJoin(dtypes, " or ", append_name), " [",
                      absl::StrJoin(shape, ", "), "]");
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const fs::path& dir) {
  if (IsListed(dir / kIndexName)) return OpenSharded(dir / kIndexName);
  if (IsListed(dir / kSingleName)) return OpenSingle(dir / kSingleName);
  return absl::NotFoundError(absl::StrCat(dir.string(), ": has neither ",
                                          kIndexName, " nor ", kSingleName));
}

absl::StatusOr<Checkpoint> Checkpoint::OpenSharded(const fs::path& index_path) {
  ASSIGN_OR_RETURN(Index index, ReadIndex(index_path));
  Checkpoint checkpoint;
  checkpoint.listing_ = index_path;
  checkpoint.shard_of_ = std::move(index.shard_of);
  ASSIGN_OR_RETURN(checkpoint.shards_, OpenInParallel(index.shards));
  for (const auto& [name, number] : checkpoint.shard_of_) {
    const SafetensorsFile& shard = checkpoint.shards_[number];
    if (!shard.entries().contains(name)) {
      return absl::NotFoundError(
          absl::StrCat(shard.path().string(), ": lacks tensor ", Excerpt(name),
                       ", which ", kIndexName, " places there"));
    }
  }
  return checkpoint;
}

absl::StatusOr<Checkpoint> Checkpoint::OpenSingle(const fs::path& path) {
  ASSIGN_OR_RETURN(SafetensorsFile file, SafetensorsFile::Open(path));
  Checkpoint checkpoint;
  checkpoint.listing_ = path;
  for (const auto& [name, entry] : file.entries()) {
    checkpoint.shard_of_[name] = 0;
  }
  checkpoint.shards_.push_back(std::move(file));
  return checkpoint;
}

absl::StatusOr<Tensor> Checkpoint::Find(std::string_view name,
                                        absl::Span<const DType> allowed,
                                        absl::Span<const int64_t> shape) const {
  const std::string key(name);
  const auto number = shard_of_.find(key);
  if (number == shard_of_.end()) {
    return absl::NotFoundError(absl::StrCat(listing_.string(),
                                            ": lacks tensor ", key, ", ",
                                            Describe(allowed, shape)));
  }
  const SafetensorsFile& shard = shards_[number->second];
  const SafetensorsFile::Entry& found = shard.entries().at(key);
  if (std::ranges::count(allowed, found.tensor.dtype) == 0 ||
      !SameShape(found.shape, shape)) {
    return absl::InvalidArgumentError(
        absl::StrCat(shard.path().string(), ": tensor ", key, " is ",
                     Describe({found.tensor.dtype}, found.shape),
                     ", but the config calls for ", Describe(allowed, shape)));
  }
  return found.tensor;
}

void Checkpoint::ForEach(
    absl::FunctionRef<void(const std::string& name, DType)> visit) const {
  for (const auto& [name, number] : shard_of_) {
    visit(name, shards_[number].entries().at(name).tensor.dtype);
  }
}

bool Checkpoint::Contains(std::string_view name) const {
  return shard_of_.contains(std::string(name));
}

}  // namespace kdtree
