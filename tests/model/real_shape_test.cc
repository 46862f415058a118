// A few layers of K2.6, as one rank of eight with random weights.

#include <cmath>
#include <cstring>

#include "tests/bench/k26.h"
#include "tests/model/harness.h"

namespace kdtree {
namespace {

using RealShapeStepTest = BackendTest;
INSTANTIATE_FOR_CUDA(RealShapeStepTest);

constexpr StepLimits kLimits = {.slots = 4,
                                .tree_budget = kMaxTreeBudget,
                                .tree_rows = kSameBitsRows,
                                .chunk_tokens = kSameBitsRows,
                                .pages_per_slot = 65};

// Its trees cross the edge of a page, and of a span of attention.
constexpr int kRoot = 2045;

TestModel FewLayers() {
  TestModel model = {.target = K26Target(), .draft = K26Drafter()};
  model.target.num_hidden_layers = 4;
  model.draft->num_hidden_layers = 1;
  model.draft->target_layer_ids = {0, 3};
  return model;
}

// They make trees that are both deep and branching.
Candidates FallingCandidates() {
  Candidates candidates;
  for (int d = 0; d < kMaxTreeDepth; ++d) {
    for (int rank = 0; rank < kMaxTreeBudget; ++rank) {
      candidates.at[d][rank] = {100 * d + rank, -0.3F - rank};
    }
  }
  return candidates;
}

TEST_P(RealShapeStepTest, ATreeRowHasTheLogitsOfItsPositionDecodedAlone) {
  Harness harness(backend(), FewLayers(), kRankOfEight, kLimits);
  harness.rank().set_draft_hook([&](const Rank::Draft& draft) {
    harness.Write(draft.candidates,
                  std::vector(draft.streams.capacity, FallingCandidates()));
  });
  const Workspace& work = harness.rank().workspace();
  const size_t tokens = SliceTokens();
  std::vector<CursorReset> roots;
  for (int slot = 0; slot < kLimits.slots; ++slot) {
    const Tokens prompt =
        RandomTokens(kRoot + 1 - 600 * slot, SliceTokens(), slot);
    harness.Prefill(slot, prompt, kLimits.chunk_tokens);
    roots.push_back({slot, {kRoot - 600 * slot, prompt.back()}});
  }

  for (const auto& [streams, budget] :
       {std::pair(1, 1), {1, 7}, {1, 16}, {1, 64}, {4, 7}, {4, 63}}) {
    SCOPED_TRACE(testing::Message() << streams << " trees of " << budget);
    StepPlan plan = {.resets = roots};
    for (int slot = streams - 1; slot >= 0; --slot)
      plan.streams.push_back({.slot = slot, .budget = budget, .width = budget});
    harness.Step(plan);
    const int first = (streams - 1) * (budget + 1);  // Of slot 0's rows.
    const auto rows = harness.Read(work.rows + first, budget + 1);
    const auto in_tree = harness.Read(work.activations.logits + first * tokens,
                                      rows.size() * tokens);

    for (const Row& row : rows) {
      for (int depth = 0; depth <= row.depth; ++depth) {
        const Cursor next = {kRoot + depth, rows[row.path[depth]].token};
        harness.Step({.resets = {{0, next}}, .streams = {{}}});
      }
      const auto alone = harness.Read(work.activations.logits, tokens);
      ASSERT_TRUE(std::isfinite(alone[0]) && alone[0] != alone[1]);
      EXPECT_EQ(std::memcmp(alone.data(), &in_tree[row.index * tokens],
                            tokens * sizeof(float)),
                0)
          << "row " << row.index << " at depth " << row.depth;
    }
  }
}

}  // namespace
}  // namespace kdtree
