#include "engine/model/skipped.h"

#include <algorithm>
#include <map>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace kdtree {
namespace {

using Names = absl::flat_hash_set<std::string>;

absl::string_view ModuleOf(absl::string_view tensor) {
  return tensor.substr(0, tensor.rfind('.'));
}

struct Usage {
  void Add(const std::string& within, const Mosaic& mosaic) {
    for (const Mosaic::Tile& tile : mosaic.tiles) {
      const std::string name = within + tile.slice.tensor;
      modules.emplace(ModuleOf(name));
      for (const StoredPart& part : StoredParts(tile.slice)) {
        tensors.insert(name + part.ending);
      }
    }
  }

  void operator()(const MatrixEntry& entry) { Add("", entry.mosaic); }
  void operator()(const BiasEntry& entry) { tensors.insert(entry.tensor); }
  void operator()(const TableEntry&) {}
  void operator()(const ExpertsEntry& entry) {
    for (int expert = 0; expert < entry.bank.experts; ++expert) {
      Add(entry.PrefixOf(expert), entry.gate_up);
      Add(entry.PrefixOf(expert), entry.down);
    }
  }

  Names tensors;
  Names modules;
};

// These serve only kernels that quantise activations or the KV cache.
bool IsCalibration(absl::string_view tensor) {
  return absl::EndsWith(tensor, ".input_scale") ||
         absl::EndsWith(tensor, ".k_scale") ||
         absl::EndsWith(tensor, ".v_scale");
}

// A leftover within a layer goes by its last part, a layer that the config does
// not count (for multi-token prediction) by its number, and others by their
// first part.
std::string KindOf(absl::string_view tensor, const Usage& usage) {
  const std::vector<std::string> parts = absl::StrSplit(tensor, '.');
  if (parts.size() < 3 || parts[1] != "layers") return parts.front();
  const std::string layer = absl::StrCat(parts[0], ".layers.", parts[2]);
  return usage.modules.contains(layer + ".input_layernorm") ? parts.back()
                                                            : layer;
}

}  // namespace

absl::StatusOr<std::string> DescribeSkipped(const TensorSource& source,
                                            const Manifest& manifest) {
  Usage usage;
  for (const Manifest::Entry& entry : manifest.entries) {
    std::visit(usage, entry.what);
  }
  std::map<std::string, int> kinds;
  int total = 0;
  std::string refused;
  source.checkpoint->ForEach([&](const std::string& name, DType) {
    const absl::string_view tensor = absl::StripPrefix(name, source.prefix);
    if (usage.tensors.contains(tensor)) return;
    if (usage.modules.contains(ModuleOf(tensor)) && !IsCalibration(tensor)) {
      refused = std::max(refused, name);
    }
    ++kinds[KindOf(tensor, usage)];
    ++total;
  });
  if (!refused.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the checkpoint has a tensor ", absl::CEscape(refused),
        ", which the config does not call for and which cannot be left out"));
  }
  if (total == 0) return "";

  constexpr int kMostKinds = 8;
  std::string text = absl::StrCat(total, " unused tensors:");
  for (int listed = 0; const auto& [kind, count] : kinds) {
    if (listed == kMostKinds) return text + " and others";
    absl::StrAppend(&text, listed++ == 0 ? " " : ", ", count, " of ",
                    absl::CEscape(kind));
  }
  return text;
}

}  // namespace kdtree
