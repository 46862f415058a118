#include "server/hub_cache.h"

#include <algorithm>
#include <cstdlib>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/mapped_file.h"
#include "base/status.h"

namespace kdtree {
namespace {

namespace fs = std::filesystem;

bool IsFolder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

// Whether `part` can be the owner or the repository in a name.
bool IsNamePart(const std::string& part) {
  return !part.empty() && part[0] != '.' && part[0] != '-' &&
         std::ranges::all_of(part, [](char c) {
           return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
         });
}

absl::StatusOr<fs::path> CacheRoot() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {
      {"HF_HUB_CACHE", ""},
      {"HF_HOME", "hub"},
      {"XDG_CACHE_HOME", "huggingface/hub"},
      {"HOME", ".cache/huggingface/hub"}};
  for (const auto& [variable, below] : kPlaces) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return absl::NotFoundError("none of HF_HUB_CACHE, HF_HOME and HOME is set");
}

absl::StatusOr<fs::path> MainSnapshot(const std::string& repository,
                                      Needed needed) {
  ASSIGN_OR_RETURN(const fs::path root, CacheRoot());
  const fs::path ref = root / repository / "refs/main";
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(ref));
  const std::string commit(
      absl::StripAsciiWhitespace(std::string(file.contents())));
  if (commit.empty() || !std::ranges::all_of(commit, absl::ascii_isxdigit)) {
    return absl::DataLossError(
        absl::StrCat(ref.string(), " holds no commit hash"));
  }
  fs::path snapshot = root / repository / "snapshots" / commit;
  const auto has = [&](const char* file) { return IsListed(snapshot / file); };
  if (!IsFolder(snapshot)) {
    return absl::NotFoundError(absl::StrCat(snapshot.string(), " is missing"));
  }
  if (!has("config.json")) {
    return absl::NotFoundError(snapshot.string() + " has no config.json");
  }
  if (needed == Needed::kWeights && !has("model.safetensors") &&
      !has("model.safetensors.index.json")) {
    return absl::NotFoundError(snapshot.string() + " has no weights");
  }
  return snapshot;
}

}  // namespace

absl::StatusOr<fs::path> FindModelFolder(const std::string& model,
                                         Needed needed) {
  if (IsFolder(model)) return fs::path(model);
  const std::vector<std::string> parts = absl::StrSplit(model, '/');
  if (parts.size() != 2 || !std::ranges::all_of(parts, IsNamePart)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "'", model,
        "' is neither a folder nor a Hugging Face name like OWNER/MODEL"));
  }
  absl::StatusOr<fs::path> snapshot =
      MainSnapshot(absl::StrCat("models--", parts[0], "--", parts[1]), needed);
  if (snapshot.ok()) return snapshot;
  return absl::NotFoundError(absl::StrCat(
      "'", model, "' is neither a folder nor in the Hugging Face cache (",
      snapshot.status().message(), "). To download it, run:\n  hf download ",
      model, needed == Needed::kConfig ? " config.json" : ""));
}

}  // namespace kdtree
