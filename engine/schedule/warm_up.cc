#include "engine/schedule/warm_up.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "base/status.h"
#include "engine/schedule/budget.h"
#include "engine/step/buckets.h"
#include "kernels/noise.h"
#include "kernels/ops.h"

namespace kdtree {
namespace {

constexpr int kRunsPerShape = 3;
constexpr int kRowsPerTree = 4;
constexpr int kLongContextStreams = 4;
constexpr int kTrialTokens = 96;

// Fills the first pages of slot 0, which it makes pages 0, 1 and so on.
absl::Status Prefill(const IdleRunner& idle, std::span<const int32_t> tokens,
                     int pages) {
  StepPlan plan;
  for (int page = 0; page < pages; ++page)
    plan.grants.push_back({0, page, page});
  for (int done = 0; done < std::ssize(tokens); plan = {}) {
    const int count =
        std::min<int>(std::ssize(tokens) - done, idle.limits.chunk_tokens);
    plan.chunks = {{.position = done, .tokens = count}};
    plan.chunk_tokens.assign(&tokens[done], &tokens[done] + count);
    idle.runner.Launch(plan);
    RETURN_IF_ERROR(idle.runner.Collect().status());
    done += count;
  }
  return absl::OkStatus();
}

// Once twice the size takes nearly twice the time, a step is bound by
// arithmetic and the rest of its curve is a line. So a slow device is soon
// measured.
bool HasStraightened(const Curve& curve, int size) {
  return size >= 16 && curve(size) > 1.8 * curve(size / 2);
}

// Steps past kSameBitsRows are long and their curve is smooth, so of those it
// is enough to time the first, each doubling and the last.
std::vector<int> BucketsToTime(int most) {
  std::vector<int> timed;
  for (const int rows : Buckets(most)) {
    if (rows <= kSameBitsRows || timed.back() == kSameBitsRows ||
        std::has_single_bit<unsigned>(rows) || rows == most) {
      timed.push_back(rows);
    }
  }
  return timed;
}

class CostMeter {
 public:
  explicit CostMeter(const IdleRunner& idle) : idle_(idle) {}

  absl::StatusOr<CostTable> Measure() {
    std::vector<int32_t> page(kPageTokens);
    std::ranges::generate(page, [this] { return RandomToken(); });
    RETURN_IF_ERROR(Prefill(idle_, page, /*pages=*/1));
    RETURN_IF_ERROR(MeasureStreams());
    RETURN_IF_ERROR(MeasureRows());
    RETURN_IF_ERROR(MeasureContext());
    return table_;
  }

 private:
  absl::Status MeasureStreams() {
    const int slots = idle_.limits.slots;
    Curve drafted;
    for (int streams = 1;; streams = std::min(2 * streams, slots)) {
      ASSIGN_OR_RETURN(const double plain, Time({.streams = streams}));
      ASSIGN_OR_RETURN(const double roots, Time(Trees(streams, streams)));
      table_.plain.Set(streams, plain);
      table_.draft.Set(streams, std::max(roots - plain, 0.0));
      drafted.Set(streams, roots);
      if (streams == slots || HasStraightened(drafted, streams)) break;
    }
    return absl::OkStatus();
  }

  absl::Status MeasureRows() {
    Curve whole;
    for (const int rows : BucketsToTime(idle_.limits.tree_rows)) {
      StepShape shape = Trees(
          std::min(CeilDiv(rows, kRowsPerTree), idle_.limits.slots), rows);
      ASSIGN_OR_RETURN(const double full, Time(shape));
      table_.verify.Set(rows, full - table_.draft(shape.streams));
      whole.Set(rows, full);
      if (rows == 1 || !std::has_single_bit<unsigned>(rows)) continue;

      const int empty = CeilDiv(rows, 4);
      shape.nodes -= empty;
      ASSIGN_OR_RETURN(const double padded, Time(shape));
      table_.node.Set(rows, std::max(full - padded, 0.0) / empty);
      // The step up to other kernels is not yet a line.
      if (rows != 2 * kSameBitsRows && HasStraightened(whole, rows)) break;
    }
    return absl::OkStatus();
  }

  // Lengthens the context until its cost stands out, or it is the longest.
  absl::Status MeasureContext() {
    const int streams = std::min(kLongContextStreams, idle_.limits.slots);
    const int longest = (idle_.limits.pages_per_slot - 1) * kPageTokens;
    if (longest == 0) return absl::OkStatus();
    const int nodes =
        std::min(streams * kMaxTreeDepth, idle_.limits.tree_rows - streams);
    const StepShape plain = {.streams = streams};
    const StepShape roots = Trees(streams, streams);
    const StepShape trees = Trees(streams, streams + nodes);

    int context = kPageTokens;
    double for_plain = 0;
    do {
      context = std::min(4 * context, longest);
      ASSIGN_OR_RETURN(for_plain, ContextSeconds(plain, context));
    } while (context < longest &&
             for_plain * context < table_.plain(streams) / 4);
    ASSIGN_OR_RETURN(const double for_roots, ContextSeconds(roots, context));
    ASSIGN_OR_RETURN(const double for_trees, ContextSeconds(trees, context));
    table_.stream_context = std::max(for_plain, 0.0) / streams;
    table_.draft_context = std::max(for_roots - for_plain, 0.0) / streams;
    table_.node_context = std::max(for_trees - for_roots, 0.0) / nodes;
    return absl::OkStatus();
  }

  // What each token of `context` adds to a step.
  absl::StatusOr<double> ContextSeconds(StepShape shape, int context) {
    ASSIGN_OR_RETURN(const double without, Time(shape));
    shape.context = context;
    ASSIGN_OR_RETURN(const double with, Time(shape));
    return (with - without) / context;
  }

  static StepShape Trees(int streams, int rows) {
    return {.streams = streams,
            .drafted = true,
            .rows = rows,
            .nodes = 1.0 * rows - streams};
  }

  // Runs are queued back to back, as in service. The first is held up by its
  // launch, and any may be by another program, so the quickest counts.
  absl::StatusOr<double> Time(const StepShape& shape) {
    StepPlan plan = PlanFor(shape);
    double least = INFINITY;
    for (int run = 0; run <= kRunsPerShape; ++run) {
      for (CursorReset& reset : plan.resets) reset.cursor.token = RandomToken();
      if (run < kRunsPerShape) idle_.runner.Launch(plan);
      plan.grants.clear();
      if (run == 0) continue;
      RETURN_IF_ERROR(idle_.runner.Collect().status());
      least = std::min(least, idle_.runner.step_seconds());
    }
    return least;
  }

  // A context is page 0 over and over, so none has to be computed.
  StepPlan PlanFor(const StepShape& shape) const {
    const auto position = static_cast<int>(shape.context);
    const int budget = shape.drafted ? kAutoBudget : 0;
    StepPlan plan;
    for (int slot = 0; slot < shape.streams; ++slot) {
      const int last = position / kPageTokens;
      for (int index = 0; index < last; ++index)
        plan.grants.push_back({slot, index, 0});
      plan.grants.push_back({slot, last, (slot + 1) % idle_.pages});
      plan.resets.push_back({slot, {.position = position}});
      plan.streams.push_back({.slot = slot,
                              .budget = budget,
                              .width = budget,
                              .calibrated = true});
    }
    if (shape.drafted) {
      plan.pruning.nodes = static_cast<int>(shape.nodes);
      plan.padding = shape.rows - shape.streams - plan.pruning.nodes;
    }
    return plan;
  }

  int32_t RandomToken() {
    return static_cast<int32_t>(RandomBits(/*seed=*/0, draws_++) %
                                idle_.vocab_size);
  }

  const IdleRunner& idle_;
  CostTable table_;
  uint64_t draws_ = 0;
};

}  // namespace

absl::StatusOr<CostTable> MeasureCosts(const IdleRunner& idle) {
  return CostMeter(idle).Measure();
}

absl::StatusOr<std::vector<double>> TryVariants(
    const IdleRunner& idle, std::span<const DraftVariant> variants,
    std::span<const std::vector<int32_t>> prompts) {
  const int budget = std::min(
      {idle.limits.tree_budget, idle.limits.tree_rows - 1, kMaxTreeDepth});
  const Stream chain = {
      .budget = budget, .width = 1, .sampling = {.temperature = 0}};
  const int room = idle.limits.pages_per_slot * kPageTokens - kBlockSize;
  std::vector<double> tokens(variants.size());
  std::vector<int> passes(variants.size());
  for (const std::span<const int32_t> prompt : prompts) {
    const int root = std::min<int>(std::ssize(prompt) - 1, room / 2);
    const int end = std::min(root + kTrialTokens, room);
    RETURN_IF_ERROR(Prefill(idle, prompt.first(root),
                            CeilDiv(end + kBlockSize, kPageTokens)));
    for (size_t i = 0; i < variants.size(); ++i) {
      StepPlan plan = {.resets = {{0, {root, prompt[root]}}},
                       .streams = {chain},
                       .variant = variants[i]};
      int position = root;
      for (; position < end; ++passes[i], plan.resets.clear()) {
        idle.runner.Launch(plan);
        ASSIGN_OR_RETURN(const StepResult result, idle.runner.Collect());
        position += static_cast<int>(result[0].size());
      }
      tokens[i] += position - root;
    }
  }
  for (size_t i = 0; i < variants.size(); ++i) tokens[i] /= passes[i];
  return tokens;
}

}  // namespace kdtree
