// The state of a step, as it lies in device memory. The host writes the plan;
// everything else is derived on the device, so the host never waits for it.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/sampling.h"
#include "kernels/types.h"

namespace kdtree {

// A request's root: its newest token, which the model has not yet run.
struct Cursor {
  int32_t position = 0;
  int32_t token = 0;
};

// How many tokens are weighed at each depth.
inline constexpr int kPoolSize = 32;

// How likely the model is to choose each token of a pool: coverage times the
// softmax of these gains times the token's Evidence (weigh.h).
struct Calibration {
  float logprob_gain = 1;  // Positive.
  float noise_gain = 0;
  float coverage = 1;  // In (0, 1].
  float joint_gain = 0;
};

// A request that gets at least one new token from this step.
struct Stream {
  int32_t slot = 0;
  int32_t budget = 0;  // Tree nodes besides the root; 0 decodes plainly.
  int32_t width = 0;   // Candidates used at each depth; 1 makes a chain.
  int32_t top_logprobs = 0;
  Sampling sampling;
  // Whether the slot has TokenStates. Without them no logit is adjusted.
  bool adjusted = false;
  int32_t min_length = 0;  // No stop token is chosen for an earlier position.
  // If false, the tree grows from the drafter's own probabilities. If true,
  // `width` is at most kPoolSize.
  bool calibrated = false;
  Calibration calibration[kMaxTreeDepth];  // By depth, from 1.

  // How many candidates the drafter lists at each depth.
  KDTREE_PORTABLE int listed() const {
    if (budget == 0) return 0;
    return calibrated ? kPoolSize : width;
  }
};

// What one request holds for or against one token.
struct alignas(8) TokenState {
  float bias = 0;
  uint32_t emitted : 30 = 0;  // Times in the output, the root included.
  uint32_t in_prompt : 1 = 0;
  uint32_t stops : 1 = 0;
};

// For each slot, the states of this rank's slice of the vocabulary.
struct TokenStates {
  TokenState* data = nullptr;  // [slots, tokens].
  int first_token = 0;
  int tokens = 0;

  KDTREE_PORTABLE bool Holds(int token) const {
    return token >= first_token && token < first_token + tokens;
  }
  KDTREE_PORTABLE TokenState& At(int slot, int token) const {
    return data[int64_t{slot} * tokens + token - first_token];
  }
};

// A run of prompt tokens whose KV this step computes. Nothing is sampled from
// it: a prompt's last token is the root of the request's first Stream.
struct Chunk {
  int32_t slot = 0;
  int32_t position = 0;  // Of its first token.
  int32_t tokens = 0;
};

struct PageGrant {
  int32_t slot = 0;
  int32_t index = 0;  // Within the request: position / kPageTokens.
  int32_t page = 0;
};

struct CursorReset {
  int32_t slot = 0;
  Cursor cursor;
};

// A step's streams. Graphs are replayed for fewer streams than they were
// captured with, so the count lives on the device.
struct Streams {
  const Stream* items = nullptr;
  const int32_t* count = nullptr;
  int capacity = 0;  // At least *count.
};

// KV is stored in cells, one per token. A page is kPageTokens cells in a row.
struct PageTable {
  int32_t* pages = nullptr;  // [slots, pages_per_slot].
  int pages_per_slot = 0;

  KDTREE_PORTABLE int32_t Cell(int slot, int position) const {
    const int page = pages[slot * pages_per_slot + position / kPageTokens];
    return page * kPageTokens + position % kPageTokens;
  }
};

// What a cell's Reals hold: a value each, or a struct of fp8.h. Only the ops
// that compute with a cell care.
enum class KvFormat : uint8_t { kReal, kFp8 };

// Which cells one rank holds. Those of the pages may be dealt out in turn, so
// that it has every position that leaves `rank` when divided by `ranks`. Every
// rank has every scratch cell: any of them may have to keep an accepted row.
struct KvShare {
  int rank = 0;
  int ranks = 1;        // A power of two that divides kPageTokens.
  int dealt_cells = 0;  // Those of the pages, or none.

  KDTREE_PORTABLE bool is_dealt() const { return ranks > 1; }
  KDTREE_PORTABLE int page_cells() const { return kPageTokens / ranks; }

  KDTREE_PORTABLE bool Owns(int position) const {
    return (position & (ranks - 1)) == rank;
  }
  KDTREE_PORTABLE int CountBefore(int position) const {
    return CeilDiv(position - rank, ranks);
  }

  KDTREE_PORTABLE bool Holds(int cell) const {
    return cell >= dealt_cells || Owns(cell);
  }
  // Where in the pool a cell lies, if it is held.
  KDTREE_PORTABLE int Place(int cell) const {
    if (!is_dealt()) return cell;
    return cell < dealt_cells ? cell / ranks
                              : cell - dealt_cells + dealt_cells / ranks;
  }
};

// The cells of the pages, then one scratch cell for each tree row.
struct KvPool {
  Real* data = nullptr;  // [layers, cells, width].
  int layers = 0;
  int cells = 0;
  int width = 0;
  KvFormat format = KvFormat::kReal;
  KvShare share;  // Only the latent cache is ever dealt out.

  KDTREE_PORTABLE int64_t Offset(int layer, int place) const {
    return (int64_t{layer} * cells + place) * width;
  }
};

// What the drafter proposes for one stream: at each depth from 1, the most
// likely tokens first. Equal ones are ordered by token.
struct Candidates {
  ScoredToken at[kMaxTreeDepth][kMaxTreeBudget];
};

// What a stream with a budget drafted, for the host to learn from.
struct DraftRecord {
  int32_t position;  // Of the root.
  int32_t nodes;
  float weight[kMaxTreeBudget];  // Of each node, as a logarithm; falling.
  ScoredToken pool[kMaxTreeDepth][kPoolSize];  // As far as they were listed.
};

// The points on which implementations of the drafter disagree.
struct DraftVariant {
  // Multiplies attention scores, as the square of a rotary amplitude would.
  float score_gain = 1;
  // Whether, in a layer with a window, a row sees no later row of its block.
  bool causal = false;
};

// Which nodes are worth a row: the heaviest among all of a step's trees.
struct Pruning {
  int32_t nodes = INT32_MAX;
  float min_weight = -INFINITY;  // A logarithm.
};

inline constexpr int kMaxTreeRows = kMaxTreeBudget + 1;

// Row 0 is the root, and parents precede their children. A missing link is -1.
// As built, rows from `actual` on are padding: token -1, depth 0, no links, and
// they see only themselves. Pruning lowers `actual` and changes nothing else.
struct Tree {
  int32_t actual;
  int32_t token[kMaxTreeRows];
  int32_t depth[kMaxTreeRows];
  int32_t parent[kMaxTreeRows];
  int32_t next_token[kMaxTreeRows];    // The row of the heaviest child.
  int32_t next_sibling[kMaxTreeRows];  // By falling weight, then by row.
  // The visibility matrix: bit j of row i is set if j is i or its ancestor.
  uint64_t visible[kMaxTreeRows][2];
};

// One token on its way through a model. The rows of a segment, which is a
// tree, a chunk or a drafter's block, are adjacent.
struct Row {
  int32_t token = -1;  // Negative for padding, whose other fields mean nothing.
  int32_t position = 0;
  int32_t slot = 0;
  int32_t cell = 0;     // Where its KV goes.
  int32_t stream = -1;  // Index into Streams; -1 in a chunk.
  int32_t index = 0;    // Within its segment.
  int32_t segment_rows = 0;
  int32_t depth = 0;  // In its tree; 0 for any other row.
  // The segment indices of its ancestors and itself, by depth.
  uint8_t path[kBlockSize] = {};

  KDTREE_PORTABLE bool is_padding() const { return token < 0; }
};

// The rows of one pass: trees and their padding first, then chunks.
struct Batch {
  Row* rows = nullptr;
  int size = 0;
  int tree_rows = 0;
  bool plain = false;  // True promises that no segment has a second row.
  PageTable page_table;
  // In host memory: the chunks that fill the last rows. A back end may attend
  // to long ones in another way, if no short one follows them.
  const Chunk* chunks = nullptr;
  int chunk_count = 0;
  bool is_half = false;  // It takes turns with another, so its sums may lag.
};

// The model's token at one row, with its log-probability at temperature 1.
struct Choice {
  ScoredToken chosen;
  ScoredToken top[kMaxTopTokens];  // The first Stream::top_logprobs are set.
};

// The outcome of one stream's walk down its tree. Unused entries are -1.
struct Acceptance {
  int32_t accept_len;  // Counts the root, so 1 means that no draft matched.
  int32_t commit_len;  // Tokens emitted; equal to accept_len.
  int32_t bonus;       // The first token that no child holds: the next root.
  int32_t accepted_path[kMaxTreeDepth];  // Tree rows, without the root.
  int32_t proposed[kBlockSize];          // The accepted tokens, then the bonus.
};

}  // namespace kdtree
