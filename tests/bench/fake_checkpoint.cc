#include "tests/bench/fake_checkpoint.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/parallel.h"
#include "base/status.h"
#include "kernels/noise.h"

namespace kdtree {
namespace {

namespace fs = std::filesystem;

constexpr int kShards = 64;
constexpr int kVisionTensors = 335;

struct FakeTensor {
  size_t bytes() const {
    size_t size = dtype == "BF16" ? 2 : 4;
    for (const int extent : shape) size *= extent;
    return size;
  }

  std::string_view dtype;
  std::vector<int> shape;
  std::vector<int32_t> values;  // Noise if empty.
};

// In the order of their names, as the safetensors library stores them.
using FakeTensors = std::map<std::string, FakeTensor>;

struct Lister {
  void operator()(const MatrixEntry& entry) {
    for (const Mosaic::Tile& tile : entry.mosaic.tiles) {
      std::vector shape = {tile.slice.tensor_rows, tile.slice.tensor_cols};
      std::erase(shape, 0);
      tensors[prefix + tile.slice.tensor] = {"BF16", shape};
    }
  }

  void operator()(const BiasEntry& entry) {
    tensors[prefix + entry.tensor] = {"F32", {entry.size}};
  }

  void operator()(const ExpertsEntry& entry) {
    for (int expert = 0; expert < entry.bank.experts; ++expert) {
      for (const Slice* slice :
           {&entry.gate_up.tiles[0].slice, &entry.gate_up.tiles[1].slice,
            &entry.down.tiles[0].slice}) {
        const std::string name =
            prefix + entry.PrefixOf(expert) + slice->tensor;
        const int rows = slice->tensor_rows;
        const int cols = slice->tensor_cols;
        tensors[name + "_packed"] = {"I32", {rows, cols / 8}};
        tensors[name + "_scale"] = {"BF16", {rows, cols / kInt4Group}};
        tensors[name + "_shape"] = {"I32", {2}, {rows, cols}};
      }
    }
  }

  void operator()(const TableEntry&) {}

  const std::string& prefix;
  FakeTensors& tensors;
};

std::vector<FakeTensors> CutIntoShards(FakeTensors tensors) {
  size_t total = 0;
  for (const auto& [name, tensor] : tensors) total += tensor.bytes();
  std::vector<FakeTensors> shards(kShards);
  for (size_t before = 0; !tensors.empty();) {
    auto node = tensors.extract(tensors.begin());
    FakeTensors& shard = shards[before * kShards / total];
    before += node.mapped().bytes();
    shard.insert(std::move(node));
  }
  return shards;
}

template <typename T>
void Write(std::ofstream& file, std::span<const T> values) {
  file.write(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

absl::Status Close(std::ofstream& file, const fs::path& path) {
  file.close();
  if (file) return absl::OkStatus();
  return absl::UnavailableError("cannot write " + path.string());
}

// With no `noise`, the data is a hole.
absl::Status WriteShard(const FakeTensors& tensors,
                        std::span<const std::byte> noise,
                        const fs::path& path) {
  std::string header = R"({"__metadata__":{})";
  size_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    absl::StrAppendFormat(
        &header, R"(,"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
        name, std::string(tensor.dtype), absl::StrJoin(tensor.shape, ","), end,
        end + tensor.bytes());
    end += tensor.bytes();
  }
  header += '}';
  const uint64_t header_bytes = RoundUp<size_t>(header.size(), 8);
  header.resize(header_bytes, ' ');

  std::ofstream file(path, std::ios::binary);
  Write(file, std::span(&header_bytes, 1));
  file << header;
  for (const auto& [name, tensor] : tensors) {
    if (noise.empty()) break;
    Write<int32_t>(file, tensor.values);
    for (size_t left = tensor.values.empty() ? tensor.bytes() : 0; left > 0;) {
      const size_t bytes = std::min(left, noise.size());
      Write(file, noise.first(bytes));
      left -= bytes;
    }
  }
  RETURN_IF_ERROR(Close(file, path));
  std::error_code error;
  fs::resize_file(path, sizeof header_bytes + header_bytes + end, error);
  return absl::ErrnoToStatus(error.value(), path.string());
}

}  // namespace

absl::StatusOr<std::vector<fs::path>> WriteFakeCheckpoint(
    const Manifest& manifest, const std::string& prefix, Contents contents,
    const fs::path& dir) {
  FakeTensors tensors;
  for (const Manifest::Entry& entry : manifest.entries) {
    std::visit(Lister{prefix, tensors}, entry.what);
  }
  for (int i = 0; i < kVisionTensors; ++i) {
    tensors[absl::StrFormat("vision_tower.%d.weight", i)] = {"BF16", {1152}};
  }
  const std::vector<FakeTensors> shards = CutIntoShards(std::move(tensors));

  std::vector<fs::path> paths;
  const fs::path index_path = dir / "model.safetensors.index.json";
  std::ofstream index(index_path);
  const char* before = "{\n  \"weight_map\": {";
  for (const FakeTensors& shard : shards) {
    const std::string file = absl::StrFormat("model-%05d-of-%06d.safetensors",
                                             paths.size() + 1, kShards);
    paths.push_back(dir / file);
    for (const auto& [name, tensor] : shard) {
      index << absl::StrFormat("%s\n    \"%s\": \"%s\"",
                               std::exchange(before, ","), name, file);
    }
  }
  index << "\n  }\n}\n";
  RETURN_IF_ERROR(Close(index, index_path));

  std::vector<uint32_t> noise(contents == Contents::kNoise ? 1 << 20 : 0);
  for (size_t i = 0; i < noise.size(); ++i) noise[i] = RandomBits(1, i);
  std::vector<absl::Status> written(kShards);
  ParallelFor(kShards, CountCores(), [&](size_t i) {
    written[i] =
        WriteShard(shards[i], std::as_bytes(std::span(noise)), paths[i]);
  });
  for (const absl::Status& status : written) RETURN_IF_ERROR(status);
  return paths;
}

}  // namespace kdtree
