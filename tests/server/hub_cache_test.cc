#include "server/hub_cache.h"

#include <cstdlib>
#include <map>
#include <optional>

#include "tests/checkpoint/scratch_dir.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Not;

constexpr char kName[] = "owner/Kimi-K2.6";
constexpr char kRepository[] = "models--owner--Kimi-K2.6";

// Runs in an empty folder, with no variable that locates a cache.
class HubCacheTest : public testing::Test {
 protected:
  HubCacheTest() {
    fs::current_path(dir_.path());
    for (const char* name :
         {"HF_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"}) {
      const char* value = std::getenv(name);
      saved_[name] =
          value != nullptr ? std::optional<std::string>(value) : std::nullopt;
      unsetenv(name);
    }
  }

  ~HubCacheTest() override {
    fs::current_path(working_dir_);
    for (const auto& [name, value] : saved_) {
      unsetenv(name.c_str());
      if (value) setenv(name.c_str(), value->c_str(), 1);
    }
  }

  // Adds a snapshot and makes it that of the main branch.
  fs::path Download(const fs::path& root, const std::string& commit = "abc1") {
    fs::path snapshot = root / kRepository / "snapshots" / commit;
    dir_.Write(snapshot / "config.json", "{}");
    dir_.Write(snapshot / "model.safetensors", "");
    dir_.Write(root / kRepository / "refs/main", commit);
    return snapshot;
  }

  static fs::path Found() {
    const absl::StatusOr<fs::path> folder =
        FindModelFolder(kName, Needed::kWeights);
    EXPECT_EQ(folder.status(), absl::OkStatus());
    return folder.value_or("");
  }

  const ScratchDir dir_;

 private:
  const fs::path working_dir_ = fs::current_path();
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(HubCacheTest, EachVariableOverridesTheOnesBefore) {
  EXPECT_THAT(FindModelFolder(kName, Needed::kWeights),
              FailsWith("HF_HUB_CACHE"));
  setenv("HOME", "a", 1);
  const fs::path at_home = Download("a/.cache/huggingface/hub");
  EXPECT_EQ(Found(), at_home);
  setenv("XDG_CACHE_HOME", "b", 1);
  const fs::path in_xdg = Download("b/huggingface/hub");
  EXPECT_EQ(Found(), in_xdg);
  setenv("HF_HOME", "c", 1);
  const fs::path in_hf_home = Download("c/hub");
  EXPECT_EQ(Found(), in_hf_home);
  setenv("HF_HUB_CACHE", "d", 1);
  EXPECT_THAT(FindModelFolder(kName, Needed::kWeights),
              FailsWith("d/models--owner"));
  const fs::path in_hub_cache = Download("d");
  EXPECT_EQ(Found(), in_hub_cache);
  setenv("HF_HUB_CACHE", "", 1);
  EXPECT_EQ(Found(), in_hf_home);
}

TEST_F(HubCacheTest, TakesTheSnapshotOfTheMainBranch) {
  setenv("HF_HUB_CACHE", "hub", 1);
  Download("hub", "aa");
  const fs::path main = Download("hub", "bb");
  Download("hub", "cc");
  dir_.Write(fs::path("hub") / kRepository / "refs/main", "bb\r\n");
  EXPECT_EQ(Found(), main);
}

TEST_F(HubCacheTest, AFolderOfTheSameNameWins) {
  setenv("HF_HUB_CACHE", "hub", 1);
  Download("hub");
  fs::create_directories(kName);
  EXPECT_EQ(Found(), kName);
}

TEST_F(HubCacheTest, ABrokenEntryGetsItsCauseAndTheDownloadCommand) {
  setenv("HF_HUB_CACHE", "hub", 1);
  Download("hub");
  for (const auto& [ref, cause] : {std::pair{"", "holds no commit hash"},
                                   {"..", "holds no commit hash"},
                                   {"def2", "snapshots/def2 is missing"}}) {
    dir_.Write(fs::path("hub") / kRepository / "refs/main", ref);
    EXPECT_THAT(
        FindModelFolder(kName, Needed::kWeights),
        AllOf(FailsWith(cause), FailsWith("hf download owner/Kimi-K2.6")));
  }
}

TEST_F(HubCacheTest, WhatCannotBeANameGetsNoDownloadCommand) {
  for (const char* model :
       {"", "kimi", "/kimi", "./kimi", "../kimi", "a/b/c", "a/", "a/b c"}) {
    EXPECT_THAT(
        FindModelFolder(model, Needed::kWeights),
        AllOf(FailsWith("neither a folder"), Not(FailsWith("hf download"))))
        << model;
  }
}

}  // namespace
}  // namespace kdtree
