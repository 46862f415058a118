// Every op against its definition. The unit tests, --self-check and each start
// on a GPU all draw on this one list.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/check/trial.h"
#include "kernels/limits.h"

namespace kdtree::check {

enum class Size : uint8_t {
  kQuick,  // Runs at every start, so all of these must take well under a
           // second.
  kSmall,  // Still within kTinyLimits, and small enough for compute-sanitizer.
  kReal,   // Within kRealLimits.
};

struct Check {
  const char* name;  // An op, and perhaps a circumstance.
  Size size;
  void (*run)(const Trial&);  // On a back end with that size's limits reserved.
};

using Checks = std::vector<Check>;

inline constexpr OpLimits kTinyLimits = {.rows = 320,
                                         .tree_rows = 320,
                                         .streams = 256,
                                         .context = 4096,
                                         .hidden = 256,
                                         .heads = 16,
                                         .query_rank = 16 * kQueryDim,
                                         .mlp_width = 256,
                                         .experts = 48,
                                         .expert_width = 480,
                                         .top_k = 8,
                                         .vocabulary = 4112,
                                         .draft_heads = 8,
                                         .quantized_weights = 1 << 18};

// Kimi K2.6 as one rank of eight, but with the whole vocabulary, and with room
// for Moonlight's experts.
inline constexpr OpLimits kRealLimits = {
    .rows = 1024,
    .tree_rows = 320,
    .streams = 256,
    .context = 262144,
    .hidden = 7168,
    .heads = 8,
    .query_rank = 1536,
    .mlp_width = 2816,
    .experts = 384,
    .expert_width = 1408,
    .top_k = 8,
    .vocabulary = 163840,
    .draft_heads = 8,
    .quantized_weights = size_t{4608} * 7168};

Checks AllChecks();

// Collective, on joined back ends with kRealLimits reserved for `ranks` as its
// kv_ranks. The first includes the second.
void CheckAcrossRanks(const Trial& trial, int rank, int ranks);
void CheckDealtAttention(const Trial& trial, int rank, int ranks);

// One of AllChecks. It is worth repeating on a GPU that is joined to others,
// whose first product holds more of its weights while an all-reduce ends.
void CheckRealProject(const Trial& trial);

// The parts of AllChecks, each from the file of that name.
Checks DenseChecks();
Checks DraftChecks();
Checks MlaChecks();
Checks MoeChecks();
Checks PromptChecks();
Checks SampleChecks();
Checks StepChecks();
Checks TreeChecks();

}  // namespace kdtree::check
