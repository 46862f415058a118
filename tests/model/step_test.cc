// Chunks, trees, batch mates and stale memory change no bit of an answer. Every
// batch here is within kSameBitsRows, so that holds on the GPU too.

#include <array>

#include "engine/step/graphs.h"
#include "tests/model/harness.h"

namespace kdtree {
namespace {

using testing::ElementsAre;

// A random model repeats itself when greedy. Seeded sampling does not.
Stream Plain(int slot) {
  return {.slot = slot, .sampling = {.seed = static_cast<uint64_t>(slot)}};
}

Stream Speculative(int slot, int budget, int width) {
  Stream stream = Plain(slot);
  stream.budget = budget;
  stream.width = width;
  return stream;
}

Stream Chain(int slot) { return Speculative(slot, kMaxTreeDepth, 1); }

// A script's candidates weigh about the same, so its trees fill level by level.
Stream BinaryTree(int slot, int depth) {
  return Speculative(slot, (2 << depth) - 2, 2);
}

// What the scripted drafter does for one slot.
struct Script {
  Tokens truth;                      // By position.
  int right_depths = kMaxTreeDepth;  // From then on every candidate is wrong.
  int right_rank = 0;                // Which candidate is the right one.

  Candidates Propose(int root_position, int vocab_size) const {
    Candidates candidates;
    for (int depth = 1; depth <= kMaxTreeDepth; ++depth) {
      for (int rank = 0; rank < kMaxTreeBudget; ++rank) {
        const bool right = depth <= right_depths && rank == right_rank;
        const int32_t token = truth.at(root_position + depth);
        candidates.at[depth - 1][rank] = {
            .token = right ? token : (token + 1 + rank) % vocab_size,
            .logprob = -1 - 0.01F * static_cast<float>(rank)};
      }
    }
    return candidates;
  }
};

class StepTest : public BackendTest {
 protected:
  static constexpr int kContext = kTestLimits.pages_per_slot * kPageTokens;

  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    const TestModel model = TestModel::Tiny("deep");
    vocab_size_ = model.target.vocab_size;
    harness_.emplace(backend(), model);
  }

  Tokens Prompt(int size, int slot) const {
    return RandomTokens(size, vocab_size_, slot);
  }

  // Decodes plainly until the slot is full, for the script and the baseline.
  // Then leaves the slot as it was after its prompt.
  void RunBaseline(const Stream& plain, int prompt_size) {
    const int slot = plain.slot;
    Tokens& truth = scripts_[slot].truth = Prompt(prompt_size, slot);
    harness_->Prefill(slot, truth);
    baselines_[slot].resize(prompt_size);
    const auto output = harness_->Decode({plain}, kContext - prompt_size);
    for (const Choice& choice : output[0]) {
      truth.push_back(choice.chosen.token);
      baselines_[slot].push_back(choice);
    }
    kv_[slot] = harness_->ReadKv(slot, {0, kComparedKv});
    Rewind(slot, prompt_size - 1);
    harness_->rank().set_draft_hook(
        [this](const Rank::Draft& draft) { FollowScripts(draft); });
  }

  void Rewind(int slot, int root) {
    harness_->PoisonKv(slot, {root, kContext - root});
    harness_->Step({.resets = {{slot, {root, scripts_[slot].truth[root]}}}});
    roots_[slot] = root;
  }

  // Checks the runs against the baselines, and returns their lengths.
  std::vector<int> Follow(const std::vector<Stream>& streams,
                          const std::vector<Choices>& runs) {
    std::vector<int> lengths(streams.size());
    for (size_t i = 0; i < streams.size(); ++i) {
      const int slot = streams[i].slot;
      lengths[i] = static_cast<int>(runs.at(i).size());
      const auto next = baselines_[slot].begin() + roots_[slot] + 1;
      EXPECT_EQ(ScoresOf(runs[i]), ScoresOf(Choices(next, next + lengths[i])))
          << "in slot " << slot << " after position " << roots_[slot];
      roots_[slot] += lengths[i];
    }
    return lengths;
  }

  std::vector<int> Step(const std::vector<Stream>& streams) {
    return Follow(streams, harness_->Step({.streams = streams}));
  }

  bool HasBaselineKv(int slot) {
    return harness_->ReadKv(slot, {0, kComparedKv}) == kv_[slot];
  }

  std::optional<Harness> harness_;
  std::array<Script, kTestLimits.slots> scripts_;

 private:
  static constexpr int kComparedKv = 2 * kPageTokens;

  void FollowScripts(const Rank::Draft& draft) {
    const auto streams =
        harness_->Read(draft.streams.items, draft.streams.capacity);
    const auto cursors = harness_->Read(draft.cursors, kTestLimits.slots);
    std::vector<Candidates> candidates(streams.size());
    for (size_t i = 0; i < streams.size(); ++i) {
      const int slot = streams[i].slot;
      candidates[i] =
          scripts_[slot].Propose(cursors[slot].position, vocab_size_);
    }
    harness_->Write(draft.candidates, candidates);
  }

  int vocab_size_ = 0;
  std::array<Choices, kTestLimits.slots> baselines_;  // By position.
  std::array<std::vector<std::byte>, kTestLimits.slots> kv_;
  std::array<int, kTestLimits.slots> roots_ = {};
};
INSTANTIATE_FOR_BACKENDS(StepTest);

TEST_P(StepTest, ChunkedPrefillEqualsWhole) {
  const Tokens prompt = Prompt(60, 0);
  const auto run = [&](int chunk_tokens) {
    harness_->FillPools(Harness::kPoison);
    harness_->Prefill(0, prompt, chunk_tokens);
    const auto scores = ScoresOf(harness_->Decode({Plain(0)}, 4)[0]);
    return std::pair(scores, harness_->ReadKv(0, {0, 60}));
  };
  const auto [scores, kv] = run(kTestLimits.chunk_tokens);
  for (const int chunk_tokens : {1, 7, kPageTokens, kPageTokens + 1}) {
    SCOPED_TRACE(chunk_tokens);
    const auto [chunked_scores, chunked_kv] = run(chunk_tokens);
    EXPECT_EQ(chunked_scores, scores);
    EXPECT_TRUE(chunked_kv == kv);
  }
}

TEST_P(StepTest, TreesAndChunksShareAStep) {
  RunBaseline(Plain(0), 10);
  RunBaseline(Plain(1), 36);
  RunBaseline(Plain(2), 21);
  harness_->PoisonKv(1, {30, 5});
  harness_->PoisonKv(2, {0, 20});

  // Slot 1 decodes in the step that ends its prompt, and slot 2 in the next.
  StepPlan plan = {.streams = {Plain(1), BinaryTree(0, 2)},
                   .chunks = {{2, 0, 20}, {1, 30, 5}}};
  for (const Chunk& chunk : plan.chunks) {
    const auto first = scripts_[chunk.slot].truth.begin() + chunk.position;
    plan.chunk_tokens.insert(plan.chunk_tokens.end(), first,
                             first + chunk.tokens);
  }
  EXPECT_THAT(Follow(plan.streams, harness_->Step(plan)), ElementsAre(1, 3));
  EXPECT_THAT(Step({Chain(0), Chain(1), Chain(2)}), ElementsAre(8, 8, 8));
}

TEST_P(StepTest, AnOracleGives24GreedyTokensIn3Passes) {
  Stream stream = {.sampling = kGreedy};
  RunBaseline(stream, 12);
  stream.budget = kMaxTreeDepth;
  stream.width = 1;
  for (int pass = 0; pass < 3; ++pass) {
    EXPECT_THAT(Step({stream}), ElementsAre(8));
  }
}

TEST_P(StepTest, ARunEndsAtTheFirstMiss) {
  RunBaseline(Plain(0), 30);
  for (int right = 0; right <= kMaxTreeDepth; ++right) {
    scripts_[0].right_depths = right;
    EXPECT_THAT(Step({Chain(0)}), ElementsAre(right + 1));
  }
  EXPECT_TRUE(HasBaselineKv(0));
}

TEST_P(StepTest, ARunFollowsSideBranches) {
  RunBaseline(Plain(0), 50);
  scripts_[0].right_rank = 1;
  EXPECT_THAT(Step({Chain(0)}), ElementsAre(1));
  for (int depth = 1; depth <= 5; ++depth) {
    EXPECT_THAT(Step({BinaryTree(0, depth)}), ElementsAre(depth + 1));
  }
  scripts_[0].right_rank = kMaxTreeBudget - 1;
  EXPECT_THAT(Step({Speculative(0, kMaxTreeBudget, kMaxTreeBudget)}),
              ElementsAre(2));
  EXPECT_THAT(Step({Plain(0)}), ElementsAre(1));
  EXPECT_TRUE(HasBaselineKv(0));
}

TEST_P(StepTest, Scenario1_7_ASeedGivesTheSameTokensInAnyTreeOrBatch) {
  constexpr int kPrompt = 20;
  Stream stream = {.sampling = {.seed = 7}};
  RunBaseline(stream, kPrompt);
  RunBaseline(Plain(1), 3);
  RunBaseline(Plain(2), 9);
  scripts_[0].right_rank = 1;
  stream.width = 2;
  for (const auto& [budget, run] : {std::pair(0, 1), {8, 3}, {64, 6}}) {
    stream.budget = budget;
    Rewind(0, kPrompt - 1);
    for (int pass = 0; pass < 3; ++pass) {
      EXPECT_THAT(Step({stream}), ElementsAre(run));
      EXPECT_THAT(Step({Plain(1), stream, BinaryTree(2, 1)}),
                  ElementsAre(1, run, 2));
    }
  }
}

TEST_P(StepTest, Scenario1_8_SecondChildrenCrossPageEdgesFromEveryOffset) {
  for (int slot = 0; slot < 3; ++slot) {
    RunBaseline(Plain(slot), 1);
    scripts_[slot].right_rank = 1;
  }
  const std::vector<Stream> plain = {Plain(0), Plain(1), Plain(2)};
  Follow(plain, harness_->Decode(plain, kPageTokens));
  for (int offset = 0; offset < kPageTokens; ++offset) {
    SCOPED_TRACE(offset);
    for (int slot = 0; slot < 3; ++slot) {
      Rewind(slot, (offset + 11 * slot) % kPageTokens);
    }
    EXPECT_THAT(Step({BinaryTree(2, 4), BinaryTree(0, 2), BinaryTree(1, 3)}),
                ElementsAre(5, 3, 4));
    Follow(plain, harness_->Decode(plain, 2 * kPageTokens));
    for (int slot = 0; slot < 3; ++slot) EXPECT_TRUE(HasBaselineKv(slot));
  }
}

// The bias makes two tokens take turns as the penalties mount, so a tree holds
// each many times over. A third would win, but it is barred for five places.
TEST_P(StepTest, Scenario1_3_AndScenario1_4_OptionsApplyAtEveryNode) {
  constexpr int kPrompt = 12;
  const auto adjusted = [](Stream stream) {
    stream.sampling = {.min_p = 0.2F,
                       .frequency_penalty = 2,
                       .presence_penalty = 1,
                       .repetition_penalty = 1.01F};
    stream.adjusted = true;
    stream.min_length = kPrompt + 5;
    return stream;
  };
  const StepPlan start = {.notes = {{0, 7, {.bias = 40}},
                                    {0, 8, {.bias = 40}},
                                    {0, 9, {.bias = 60, .stops = 1}}}};
  harness_->Step(start);
  RunBaseline(adjusted(Plain(0)), kPrompt);
  const auto output = std::span(scripts_[0].truth).subspan(kPrompt);
  EXPECT_EQ(std::ranges::find(output, 9) - output.begin(), 5);
  EXPECT_GT(std::ranges::count(output.first(40), 7), 5);
  EXPECT_GT(std::ranges::count(output.first(40), 8), 5);

  harness_->Step(start);
  EXPECT_THAT(Step({adjusted(Chain(0))}), ElementsAre(8));
  scripts_[0].right_rank = 1;
  for (int pass = 0; pass < 8; ++pass) {
    EXPECT_THAT(Step({adjusted(BinaryTree(0, 4))}), ElementsAre(5));
  }
}

// The scripts' nodes weigh -1 for each level, so the chains are cut level.
TEST_P(StepTest, PrunedTreesChangeNoToken) {
  RunBaseline(Plain(0), 5);
  RunBaseline(Plain(1), 29);
  const auto step = [&](Pruning pruning) {
    const StepPlan plan = {.streams = {Chain(0), Chain(1)}, .pruning = pruning};
    return Follow(plan.streams, harness_->Step(plan));
  };
  EXPECT_THAT(step({.nodes = 5}), ElementsAre(4, 3));
  EXPECT_THAT(step({.nodes = 0}), ElementsAre(1, 1));
  EXPECT_THAT(step({.nodes = 12, .min_weight = -4.5F}), ElementsAre(5, 5));
  EXPECT_EQ(harness_->rank().drafts()[1].position, 28 + 3 + 1);
  EXPECT_THAT(step({}), ElementsAre(8, 8));
  Step({Plain(0)});
  EXPECT_TRUE(harness_->rank().drafts().empty());
}

TEST_P(StepTest, TwoStepsInFlightKeepTheirOwnPlansAndResults) {
  RunBaseline(Plain(0), 5);
  RunBaseline(Plain(1), 29);
  scripts_[1].right_depths = 2;
  const std::vector<std::vector<Stream>> steps = {{Chain(0), Chain(1)},
                                                  {Chain(1)},
                                                  {Plain(1), Plain(0)},
                                                  {Plain(0)},
                                                  {Chain(1), BinaryTree(0, 3)}};
  std::vector<std::vector<int>> lengths(steps.size());
  harness_->rank().Launch({.streams = steps[0]});
  for (size_t i = 0; i < steps.size(); ++i) {
    if (i + 1 < steps.size())
      harness_->rank().Launch({.streams = steps[i + 1]});
    lengths[i] = Follow(steps[i], harness_->Collect());
  }
  EXPECT_EQ(lengths,
            (std::vector<std::vector<int>>{{8, 3}, {3}, {1, 1}, {1}, {3, 4}}));
}

// The real drafter runs here. Its rows are padded too: five streams are drafted
// as six, and 23 rows are verified as 24, of which one chain leaves 2 empty.
TEST_P(StepTest, Scenario3_5_UnusedMemoryChangesNothing) {
  const std::vector<Stream> streams = {Speculative(0, 9, 1), Plain(1),
                                       Speculative(2, 6, 3), Plain(4),
                                       Speculative(5, 3, 3)};
  const auto run = [&](std::byte stale) {
    harness_->FillPools(stale);
    for (const Stream& stream : streams) {
      harness_->FillWorkspace(stale);
      harness_->Prefill(stream.slot, Prompt(1 + 7 * stream.slot, stream.slot));
    }
    Choices seen;
    for (int step = 0; step < 6; ++step) {
      harness_->FillWorkspace(stale);
      for (const Choices& emitted : harness_->Step({.streams = streams})) {
        seen.insert(seen.end(), emitted.begin(), emitted.end());
      }
      const auto drafts = harness_->Read(
          harness_->rank().workspace().candidates, streams.size());
      for (const int i : {0, 2, 4}) seen.push_back({drafts[i].at[0][0]});
    }
    return ScoresOf(seen);
  };
  EXPECT_EQ(run(Harness::kPoison), run(std::byte{0}));
}

TEST(BucketsTest, HaveFourSizesForEachDoublingAndEndAtTheLimit) {
  EXPECT_THAT(Buckets(1), ElementsAre(1));
  EXPECT_THAT(Buckets(8), ElementsAre(1, 2, 3, 4, 6, 8));
  EXPECT_THAT(Buckets(50), ElementsAre(1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24,
                                       28, 32, 40, 48, 50));
}

}  // namespace
}  // namespace kdtree
