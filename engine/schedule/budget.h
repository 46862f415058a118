// How many tree rows each stream of a step gets.
#pragma once

#include <array>
#include <deque>
#include <span>
#include <vector>

#include "engine/options.h"
#include "engine/schedule/step_costs.h"
#include "kernels/batch.h"

namespace kdtree {

// The nodes that `auto` builds for each stream, before they are pruned.
inline constexpr int kAutoBudget = 16;

// The nodes, besides the root, that `speculation` gives a stream.
int TreeBudget(Speculation speculation);

// A StepLimits::tree_rows. Past a couple of thousand rows a step is bound
// by arithmetic, where a draft costs what it saves.
int TreeRows(Speculation speculation, int slots);

// Gives `stream` the largest tree that `speculation` allows, among those that
// cannot grow deeper than `max_depth`. Returns how deep it can grow.
int ChooseTree(Speculation speculation, int max_depth, Stream& stream);

// Cuts the streams' trees down to one size, if that is what it takes to fit
// them in `rows`. REQUIRES: there is a row for each stream.
void ShrinkTrees(std::span<Stream> streams, int rows);

// The chance that each node of a tree is accepted, falling; then zeros.
using NodeOdds = std::array<float, kAutoBudget>;

struct RowChoice {
  int rows = 0;
  float min_odds = 0;  // Below this a node does not pay for its row.
  double tokens_per_second = 0;
};

// What each of `buckets` is expected to give a step like `plain` if `trees` of
// its streams draft, and their trees are like the `recent` ones. Buckets past
// kSameBitsRows are left out, unless the streams need them or one is over 5%
// faster than any step within it. REQUIRES: `recent` is not empty.
std::vector<RowChoice> RateBuckets(std::span<const int> buckets,
                                   const StepShape& plain, int trees,
                                   const std::deque<NodeOdds>& recent,
                                   const StepCosts& costs);

}  // namespace kdtree
