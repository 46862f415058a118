// Drives a Rank as the scheduler would, but with every page granted at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/step/rank.h"
#include "tests/kernels/backends.h"

namespace kdtree {

using Tokens = std::vector<int32_t>;
using Choices = std::vector<Choice>;

inline constexpr Sampling kGreedy = {.temperature = 0};
inline constexpr StepLimits kTestLimits = {.slots = 6,
                                           .tree_budget = kMaxTreeBudget,
                                           .tree_rows = 72,
                                           .chunk_tokens = 64,
                                           .pages_per_slot = 4};

// For steps that a test cannot go on without.
void OrDie(const absl::Status& status);

template <typename T>
T OrDie(absl::StatusOr<T> result) {
  OrDie(result.status());
  return *std::move(result);
}

// The folder of a model that tests/refs/model.py writes: "wide" or "deep".
std::filesystem::path TinyModelDir(std::string_view name);

struct TestModel {
  // `draft_dir` may be empty.
  static TestModel Open(const std::filesystem::path& target_dir,
                        const std::filesystem::path& draft_dir);
  static TestModel Tiny(std::string_view name);
  static TestModel Example();  // tiny-kimi, which is trained.

  // Without a drafter, the tree budget becomes 0.
  RankSpec Spec(Shard shard = {}, StepLimits limits = kTestLimits) const;
  WeightSource source() const;

  TargetConfig target;
  std::optional<DraftConfig> draft;
  std::optional<Checkpoint> target_weights;
  std::optional<Checkpoint> draft_weights;
  KvFormat kv_format = KvFormat::kReal;
  bool deals_kv = false;
};

class Harness {
 public:
  Harness(Backend& backend, const TestModel& model, Shard shard = {},
          StepLimits limits = kTestLimits);

  Rank& rank() { return *rank_; }
  int Page(int slot, int index) const;

  // What each stream emitted.
  std::vector<Choices> Collect();
  std::vector<Choices> Step(const StepPlan& plan);

  // Runs all but the last token of `prompt`, which becomes the slot's root.
  void Prefill(int slot, std::span<const int32_t> prompt,
               int chunk_tokens = 64);

  // Steps the streams together, and returns what each emitted.
  std::vector<Choices> Decode(const std::vector<Stream>& streams, int steps);

  // The bytes that both models keep for these positions.
  std::vector<std::byte> ReadKv(int slot, Range positions);
  void PoisonKv(int slot, Range positions);

  // The bytes of NaN in either precision.
  static constexpr std::byte kPoison{0xFF};
  void FillPools(std::byte value);
  void FillWorkspace(std::byte value);

  template <typename T>
  std::vector<T> Read(const T* device, size_t count) {
    std::vector<T> host(count);
    backend_.Copy(host.data(), device, count * sizeof(T));
    OrDie(backend_.Finish());
    return host;
  }

  template <typename T>
  void Write(T* device, const std::vector<T>& host) {
    backend_.Copy(device, host.data(), host.size() * sizeof(T));
  }

 private:
  void Fill(std::span<std::byte> device, std::byte value);
  std::span<std::byte> Cells(const KvPool& pool, int layer, Range cells) const;
  std::vector<std::span<std::byte>> KvOf(int slot, Range positions) const;

  Backend& backend_;
  StepLimits limits_;
  std::unique_ptr<Rank> rank_;
};

Tokens RandomTokens(int count, int vocab_size, uint32_t seed);

Tokens TokensOf(const Choices& choices);

// Comparing these compares log-probabilities exactly.
std::vector<std::pair<int32_t, float>> ScoresOf(const Choices& choices);

}  // namespace kdtree
