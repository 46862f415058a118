#include "engine/schedule/budget.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "kernels/ops.h"

namespace kdtree {
namespace {

constexpr int kWorthwhileRows = 2048;

// The gain in speed for which a step gives up the same bits.
constexpr double kPriceOfSameBits = 1.05;

void Shrink(Stream& stream, int budget) {
  stream.budget = std::min(stream.budget, budget);
  stream.width = std::min(stream.width, budget);
}

// Recent trees dealt into imagined steps, each with its nodes ranked together.
class Forecast {
 public:
  struct Yield {
    double nodes = 0;
    double tokens = 0;
  };

  Forecast(const std::deque<NodeOdds>& recent, int trees)
      : steps_(std::max<size_t>(recent.size() / trees, 1)),
        nodes_(size_t{kAutoBudget} * trees) {
    for (size_t i = 0; i < steps_ * trees; ++i) {
      const NodeOdds& tree = recent[recent.size() - 1 - i % recent.size()];
      odds_.insert(odds_.end(), tree.begin(), tree.end());
    }
    sums_.resize(odds_.size());
    for (size_t first = 0; first < odds_.size(); first += nodes_) {
      float* step = &odds_[first];
      std::sort(step, step + nodes_, std::greater());
      std::partial_sum(step, step + nodes_, &sums_[first]);
    }
  }

  // The mean over the steps, if each keeps what the device would.
  Yield Keep(size_t most, float min_odds) const {
    Yield total;
    for (size_t first = 0; first < odds_.size(); first += nodes_) {
      const float* step = &odds_[first];
      const size_t kept = std::upper_bound(step, step + std::min(most, nodes_),
                                           min_odds, std::greater()) -
                          step;
      total.nodes += static_cast<double>(kept);
      if (kept > 0) total.tokens += sums_[first + kept - 1];
    }
    const auto steps = static_cast<double>(steps_);
    return {total.nodes / steps, total.tokens / steps};
  }

 private:
  size_t steps_;
  size_t nodes_;  // In each.
  std::vector<float> odds_;
  std::vector<float> sums_;
};

void PreferSameBits(std::vector<RowChoice>& choices, double plain_rate) {
  const auto is_large = [](const RowChoice& choice) {
    return choice.rows > kSameBitsRows;
  };
  double best_small = plain_rate;
  double best_large = 0;
  for (const RowChoice& choice : choices) {
    double& best = is_large(choice) ? best_large : best_small;
    best = std::max(best, choice.tokens_per_second);
  }
  if (best_large < kPriceOfSameBits * best_small)
    std::erase_if(choices, is_large);
}

}  // namespace

int TreeBudget(Speculation speculation) {
  if (speculation.kind == Speculation::Kind::kOff) return 0;
  if (speculation.kind == Speculation::Kind::kChain) return kMaxTreeDepth;
  if (speculation.kind == Speculation::Kind::kAuto) return kAutoBudget;
  return speculation.tree_budget;
}

int TreeRows(Speculation speculation, int slots) {
  int rows = slots * (TreeBudget(speculation) + 1);
  // With many streams, nodes past a chain's worth never pay.
  if (speculation.kind == Speculation::Kind::kAuto)
    rows = std::min(rows, std::max(slots * kBlockSize, kSameBitsRows));
  return std::min(rows, std::max(kWorthwhileRows, slots));
}

int ChooseTree(Speculation speculation, int max_depth, Stream& stream) {
  stream.budget = TreeBudget(speculation);
  stream.width =
      speculation.kind == Speculation::Kind::kChain ? 1 : stream.budget;
  // Any tree may turn out a chain, so only its budget can bound its depth.
  if (max_depth < kMaxTreeDepth) Shrink(stream, max_depth);
  return std::min(stream.budget, kMaxTreeDepth);
}

void ShrinkTrees(std::span<Stream> streams, int rows) {
  int nodes = 0;
  int trees = 0;
  for (const Stream& stream : streams) {
    nodes += stream.budget;
    if (stream.budget > 0) ++trees;
  }
  const int room = rows - static_cast<int>(streams.size());
  if (nodes <= room) return;
  for (Stream& stream : streams) Shrink(stream, room / trees);
}

std::vector<RowChoice> RateBuckets(std::span<const int> buckets,
                                   const StepShape& plain, int trees,
                                   const std::deque<NodeOdds>& recent,
                                   const StepCosts& costs) {
  const Forecast forecast(recent, trees);
  const int streams = plain.streams;
  std::vector<RowChoice> choices;
  for (const int rows : buckets) {
    if (rows < streams) continue;
    StepShape shape = plain;
    shape.drafted = true;
    shape.rows = rows;
    const auto rate = [&](float min_odds) {
      const auto [nodes, tokens] = forecast.Keep(rows - streams, min_odds);
      shape.nodes = nodes;
      return (streams + tokens) / costs.Seconds(shape);
    };
    // A node must bring the tokens that the time of its row would have.
    const auto min_odds =
        static_cast<float>(rate(0) * costs.NodeSeconds(shape));
    choices.push_back({rows, min_odds, rate(min_odds)});
    if (rows >= streams + trees * kAutoBudget) break;
  }
  if (streams <= kSameBitsRows)
    PreferSameBits(choices, streams / costs.Seconds(plain));
  return choices;
}

}  // namespace kdtree
