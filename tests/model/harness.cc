#include "tests/model/harness.h"

#include <algorithm>
#include <iostream>
#include <random>

#include "tests/refs/kdtr_io.h"

namespace kdtree {

void OrDie(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::abort();
}

std::filesystem::path TinyModelDir(std::string_view name) {
  return KdtrDir() / "model" / name;
}

TestModel TestModel::Open(const std::filesystem::path& target_dir,
                          const std::filesystem::path& draft_dir) {
  TestModel model = {.target = OrDie(LoadTargetConfig(target_dir)),
                     .target_weights = OrDie(Checkpoint::Open(target_dir))};
  if (!draft_dir.empty()) {
    model.draft = OrDie(LoadDraftConfig(draft_dir, model.target));
    model.draft_weights = OrDie(Checkpoint::Open(draft_dir));
  }
  return model;
}

TestModel TestModel::Tiny(std::string_view name) {
  return Open(TinyModelDir(name) / "target", TinyModelDir(name) / "draft");
}

TestModel TestModel::Example() {
  const auto folder = SourceDir() / "examples/tiny-kimi";
  return Open(folder / "target", folder / "draft");
}

RankSpec TestModel::Spec(Shard shard, StepLimits limits) const {
  if (!draft) limits.tree_budget = 0;
  return {target, draft, shard, limits, kv_format, deals_kv};
}

WeightSource TestModel::source() const {
  return {.target = target_weights ? &*target_weights : nullptr,
          .draft = draft_weights ? &*draft_weights : nullptr};
}

Harness::Harness(Backend& backend, const TestModel& model, Shard shard,
                 StepLimits limits)
    : backend_(backend),
      limits_(limits),
      rank_(OrDie(Rank::Load(backend, model.Spec(shard, limits), model.source(),
                             limits.slots * limits.pages_per_slot))) {
  StepPlan plan;
  for (int slot = 0; slot < limits.slots; ++slot) {
    for (int index = 0; index < limits.pages_per_slot; ++index) {
      plan.grants.push_back({slot, index, Page(slot, index)});
    }
  }
  Step(plan);
}

// A slot's pages are neither adjacent nor in order.
int Harness::Page(int slot, int index) const {
  return (limits_.pages_per_slot - 1 - index) * limits_.slots + slot;
}

std::vector<Choices> Harness::Collect() {
  std::vector<Choices> runs;
  for (const std::span<const Choice> run : OrDie(rank_->Collect())) {
    runs.emplace_back(run.begin(), run.end());
  }
  return runs;
}

std::vector<Choices> Harness::Step(const StepPlan& plan) {
  rank_->Launch(plan);
  return Collect();
}

void Harness::Prefill(int slot, std::span<const int32_t> prompt,
                      int chunk_tokens) {
  const int root = static_cast<int>(prompt.size()) - 1;
  for (int first = 0; first < root; first += chunk_tokens) {
    const int count = std::min(chunk_tokens, root - first);
    const auto tokens = prompt.subspan(first, count);
    Step({.chunks = {{slot, first, count}},
          .chunk_tokens = {tokens.begin(), tokens.end()}});
  }
  Step({.resets = {{slot, {root, prompt.back()}}}});
}

std::vector<Choices> Harness::Decode(const std::vector<Stream>& streams,
                                     int steps) {
  std::vector<Choices> emitted(streams.size());
  for (int step = 0; step < steps; ++step) {
    const std::vector<Choices> runs = Step({.streams = streams});
    for (size_t i = 0; i < runs.size(); ++i) {
      emitted[i].insert(emitted[i].end(), runs[i].begin(), runs[i].end());
    }
  }
  return emitted;
}

std::span<std::byte> Harness::Cells(const KvPool& pool, int layer,
                                    Range cells) const {
  const size_t size = backend_.real_size();
  return {reinterpret_cast<std::byte*>(pool.data) +
              pool.Offset(layer, cells.first) * size,
          size * cells.count * pool.width};
}

std::vector<std::span<std::byte>> Harness::KvOf(int slot,
                                                Range positions) const {
  const RequestState& state = rank_->state();
  const int end = positions.first + positions.count;
  std::vector<std::span<std::byte>> pieces;
  for (int position = positions.first; position < end;) {
    const int offset = position % kPageTokens;
    const Range cells = {
        Page(slot, position / kPageTokens) * kPageTokens + offset,
        std::min(kPageTokens - offset, end - position)};
    for (const KvPool& pool : {state.target_kv, state.draft_kv}) {
      for (int layer = 0; layer < pool.layers; ++layer) {
        pieces.push_back(Cells(pool, layer, cells));
      }
    }
    position += cells.count;
  }
  return pieces;
}

std::vector<std::byte> Harness::ReadKv(int slot, Range positions) {
  std::vector<std::byte> all;
  for (const std::span<std::byte> piece : KvOf(slot, positions)) {
    const std::vector<std::byte> bytes = Read(piece.data(), piece.size());
    all.insert(all.end(), bytes.begin(), bytes.end());
  }
  return all;
}

void Harness::Fill(std::span<std::byte> device, std::byte value) {
  Write(device.data(), std::vector(device.size(), value));
}

void Harness::PoisonKv(int slot, Range positions) {
  for (const std::span<std::byte> piece : KvOf(slot, positions)) {
    Fill(piece, kPoison);
  }
}

void Harness::FillPools(std::byte value) {
  const RequestState& state = rank_->state();
  for (const KvPool& pool : {state.target_kv, state.draft_kv}) {
    for (int layer = 0; layer < pool.layers; ++layer) {
      Fill(Cells(pool, layer, {0, pool.cells}), value);
    }
  }
}

void Harness::FillWorkspace(std::byte value) {
  const Workspace& work = rank_->workspace();
  Fill({reinterpret_cast<std::byte*>(work.rows), work.bytes}, value);
}

Tokens RandomTokens(int count, int vocab_size, uint32_t seed) {
  std::mt19937 random(seed);
  Tokens tokens(count);
  for (int32_t& token : tokens) token = random() % vocab_size;
  return tokens;
}

Tokens TokensOf(const Choices& choices) {
  Tokens tokens;
  for (const Choice& choice : choices) tokens.push_back(choice.chosen.token);
  return tokens;
}

std::vector<std::pair<int32_t, float>> ScoresOf(const Choices& choices) {
  std::vector<std::pair<int32_t, float>> scores;
  for (const Choice& choice : choices) {
    scores.emplace_back(choice.chosen.token, choice.chosen.logprob);
  }
  return scores;
}

}  // namespace kdtree
