// What the scheduler asks of the ranks, and what it gets back.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/step/masks.h"
#include "kernels/batch.h"

namespace kdtree {

// What any one step may hold.
struct StepLimits {
  int slots = 0;         // Also the most streams, and the most chunks.
  int tree_budget = 0;   // Of one stream.
  int tree_rows = 0;     // A plan's TreeRows(); at least `slots`.
  int chunk_tokens = 0;  // The sum over chunks.
  int pages_per_slot = 0;
};

struct TokenNote {
  int32_t slot = 0;
  int32_t token = 0;
  TokenState state;
};

struct PageMove {
  int32_t page = 0;
  int32_t host_page = 0;
};

// A chunk whose rows each score the token that follows.
struct ScoredChunk {
  Chunk chunk;
  int32_t first = 0;  // Of those tokens, in the plan's scored_tokens.
  int32_t top_logprobs = 0;
};

// A plan names slots, not lengths: those live on the device, so it can be made
// before the previous step's result is known.
//
// A stream must own the pages up to its root's position plus its tree's depth.
// It may follow its own last chunk in the same step, but then has no budget:
// the drafter runs before that chunk's context exists.
struct StepPlan {
  std::vector<PageGrant> grants;
  std::vector<CursorReset> resets;  // For each stream in its first step.
  std::vector<Stream> streams;
  std::vector<Chunk> chunks;
  std::vector<int32_t> chunk_tokens;  // Of all chunks, end to end.
  // For each adjusted stream in its first step, the states that are not blank.
  // A slot's notes are adjacent, and replace all that it had.
  std::vector<TokenNote> notes;
  // To the host's tier, and then from it, beside the rest of the step. That may
  // not use a restored page, and may write to a saved one only if it grants it.
  std::vector<PageMove> saves;
  std::vector<PageMove> restores;
  DraftVariant variant;
  Pruning pruning;
  int32_t padding = 0;  // Tree rows that pruning leaves empty, to time them.
  std::vector<ScoredChunk> scored;
  std::vector<int32_t> scored_tokens;
  // The step stops before it chooses tokens, until Constrain.
  bool masked = false;

  int64_t Budgets() const {
    int64_t sum = 0;
    for (const Stream& stream : streams) sum += stream.budget;
    return sum;
  }

  // Enough for the trees, however they turn out.
  int TreeRows() const {
    return static_cast<int>(std::ssize(streams) + padding +
                            std::min<int64_t>(Budgets(), pruning.nodes));
  }
};

// For each of the plan's streams, the one to kBlockSize tokens that it emitted.
using StepResult = std::vector<std::span<const Choice>>;

// Runs steps in order. Use it from one thread.
class StepRunner {
 public:
  static constexpr int kStepsInFlight = 2;

  virtual ~StepRunner() = default;

  // Does not wait for the device. REQUIRES: fewer than kStepsInFlight steps are
  // uncollected.
  virtual void Launch(const StepPlan& plan) = 0;

  // Waits for the oldest uncollected step. The result is valid until the next
  // Launch. After an error no step can run.
  virtual absl::StatusOr<StepResult> Collect() = 0;

  // These two finish a masked step, in this order, before the next Launch. The
  // step before may be collected first. The device verifies the trees while the
  // host works out their masks. There is a tree for each stream, or none if the
  // step does not draft.
  virtual absl::StatusOr<std::span<const Tree>> AwaitTrees() {
    return std::span<const Tree>();
  }
  virtual void Constrain(const StepMasks& /*masks*/) {}

  // A failure that needs no step to show. Any thread may ask.
  virtual absl::Status health() const { return absl::OkStatus(); }

  // How long the device took over the step that was collected last.
  virtual double step_seconds() const = 0;

  // What each stream of that step drafted; empty if none had a budget. Valid as
  // long as its result.
  virtual std::span<const DraftRecord> drafts() const = 0;

  // Likewise, the rows of its scored chunks, end to end.
  virtual std::span<const Choice> scores() const { return {}; }
};

}  // namespace kdtree
