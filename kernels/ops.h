// The operations that the models and the step are written in. The CPU back end
// defines what each computes. They are coarse so that CUDA can fuse within one.
//
// Every pointer is to device memory and every array is row-major. An op is
// enqueued: it never allocates or blocks, so it may be recorded in a graph, and
// its failure surfaces in Backend::Wait.
//
// The bits of a row's result depend on that row and its KV alone, never on the
// batch or the tree around it: on the CPU always, and on the GPU in batches of
// up to kSameBitsRows rows. Nothing reads a cell that no row may see.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/format.h"
#include "kernels/types.h"

namespace kdtree {

inline constexpr int kSameBitsRows = 256;

// y = W x. `rows` is a multiple of 16 and `cols` of 32. Only routed experts may
// be INT4. Tables, the router, key_up and value_up are always BF16.
struct Matrix {
  KDTREE_PORTABLE RowLayout layout() const { return {format, cols}; }
  KDTREE_PORTABLE size_t bytes() const {
    return static_cast<size_t>(rows) * layout().bytes;
  }
  KDTREE_PORTABLE const std::byte* row(int64_t index) const {
    return reinterpret_cast<const std::byte*>(data) + index * layout().bytes;
  }

  const Bf16* data = nullptr;  // [rows, cols] in BF16; otherwise, see row().
  int rows = 0;
  int cols = 0;
  Format format = Format::kBf16;
};

// weight * x / sqrt(mean(x^2) + epsilon).
struct Norm {
  const Bf16* weight = nullptr;
  float epsilon = 0;
};

// Pair i of a vector turns by position * turns[i] / 2^64 of a circle. Integer
// phases stay exact at positions where an FP32 angle is off by a degree.
struct Rotary {
  const uint64_t* turns = nullptr;
  float amplitude = 1;  // Multiplies the cosine and the sine.
};

// down(silu(gate x) * up x).
struct MlpWeights {
  Matrix gate_up;  // Row 2i is gate's row i, and row 2i + 1 is up's.
  Matrix down;
};

// A layer's routed experts, still in their format, in the back end's own
// layout.
struct ExpertBank {
  std::byte* data = nullptr;  // experts * Backend::ExpertBytes(bank).
  int experts = 0;
  int hidden = 0;  // A multiple of 128.
  int width = 0;   // A multiple of 32.
  Format format = Format::kInt4;
};

// As in a checkpoint, rows of the same parity have the same gain throughout an
// expert's matrix, and the same FP8 scales within each 32 rows.
struct PackExpertsParams {
  MlpWeights experts;  // In both matrices, `count` lie one below the other.
  int first = 0;
  int count = 0;
  ExpertBank bank;
};

// Value i depends on `seed` and i alone, and is the same on every back end.
struct FillRandomParams {
  enum class Kind {
    kBits,     // Uniform 32-bit words.
    kUniform,  // BF16, uniform in center +- radius.
    kRows,     // The words of quantised rows: see random_weights.h.
  };
  Kind kind = Kind::kBits;
  void* out = nullptr;
  size_t count = 0;
  uint64_t seed = 0;
  float center = 0;
  float radius = 0;
  Format format = Format::kBf16;  // These three are for kRows.
  int cols = 0;
  int part_rows = 0;
};

// Tokens outside this rank's slice of the table, and padding, give zeros.
struct EmbedParams {
  Batch batch;
  Matrix table;
  int first_token = 0;
  Real* out = nullptr;  // [batch.size, table.cols].
};

// Exactly one of `out` and `logits` is set.
struct LinearParams {
  const Real* x = nullptr;  // [rows, weight.cols].
  int rows = 0;
  Matrix weight;
  Real* out = nullptr;      // [rows, weight.rows].
  float* logits = nullptr;  // The same, unrounded.
};

struct MlpParams {
  const Real* x = nullptr;  // [rows, hidden].
  int rows = 0;
  MlpWeights weights;
  Real* out = nullptr;  // [rows, hidden].
};

// Copies some columns of the residual stream aside, for the drafter.
struct Tap {
  Real* out = nullptr;  // [rows, out_width]. Null for no tap.
  int out_width = 0;
  int out_column = 0;
  int column = 0;  // These four are multiples of 8.
  int columns = 0;
};

// residual += the sum of `terms` over terms and ranks; out = norm(residual).
// Collective.
struct AddNormParams {
  const Real* terms = nullptr;  // [rows, term_count, width].
  int term_count = 1;
  int rows = 0;
  int width = 0;              // A multiple of 128, at most 8192.
  float* residual = nullptr;  // [rows, width].
  bool first = false;         // Takes the residual as zero, without reading it.
  Norm norm;
  Real* out = nullptr;  // [rows, width].
  Tap tap;
  // Lets the sum run beside later ops, which must leave these arrays alone. It
  // is complete after the next sum that may lag, or after CatchUp.
  bool may_lag = false;
};

// Without query_norm and query_up, `down` starts with this rank's q_proj.
struct MlaWeights {
  KDTREE_PORTABLE int query_rank() const { return down.rows - kMlaCellDim; }

  int heads = 0;                      // On this rank.
  Matrix down;                        // q_a_proj, then kv_a_proj_with_mqa.
  const Bf16* query_norm = nullptr;   // [query_up.cols].
  const Bf16* latent_norm = nullptr;  // [kLatentDim].
  Matrix query_up;                    // [heads * kQueryDim, q_lora_rank].
  Matrix key_up;    // [heads * kLatentDim, kHeadDim]: each head's, transposed.
  Matrix value_up;  // [heads * kHeadDim, kLatentDim].
};

// Writes each row's latent and rotated key to its cell, and its queries in
// absorbed form; those of batch.chunks in any form that MlaAttend expects.
// Rotation pairs elements 2i and 2i + 1. A cell that is not held is left out.
struct MlaProjectParams {
  const Real* x = nullptr;  // [batch.size, hidden].
  Batch batch;
  MlaWeights weights;
  Rotary rotary;
  KvPool cache;
  int layer = 0;
  Real* queries = nullptr;  // [batch.size, heads, kMlaCellDim].
};

// Attention under the tree mask. A row sees the pages of its slot up to
// position - depth, then the cells of the rows on its path below the root.
// Padding gives zeros. REQUIRES: PlanAttention has run for this batch, whose
// cells are as PackRows leaves them.
//
// Over a cache that is dealt out, this is collective. Each rank attends for the
// heads of all over the positions that it owns, and a head's results are merged
// by their weights in rank order.
struct MlaAttendParams {
  const Real* queries = nullptr;  // [batch.size, heads, kMlaCellDim].
  Batch batch;
  int heads = 0;
  float scale = 0;
  KvPool cache;
  int layer = 0;
  Matrix value_up;
  Real* out = nullptr;  // [batch.size, heads, kHeadDim].
  Matrix key_up;        // Needed only for batch.chunks.
};

struct MoeWeights {
  Matrix router;                // [routed.experts rounded up to 16, hidden].
  const float* bias = nullptr;  // [routed.experts]. Chooses, never weighs.
  int top_k = 0;                // At most 8.
  bool normalize = true;
  float scale = 1;
  ExpertBank routed;  // At most 512 experts.
  MlpWeights shared;
  // The experts form equal groups, of at least two each. A row may choose only
  // from the `top_groups` whose two best keys have the largest sum.
  int groups = 1;  // At most 32.
  int top_groups = 1;
};

struct Route {
  int32_t expert = -1;  // -1 for padding.
  float weight = 0;
};

// Routes each row to the experts with the largest sigmoid(router x) + bias,
// largest first and the lower index on a tie. A row's terms are the weighted
// outputs of its routes, zero for padding, and then the shared expert's.
struct MoeParams {
  const Real* x = nullptr;  // [batch.size, hidden].
  Batch batch;
  MoeWeights weights;
  Route* routes = nullptr;  // [batch.size, top_k].
  Real* terms = nullptr;    // [batch.size, top_k + 1, hidden].
};

// Lays out kBlockSize rows for each stream: its root, then masks. The blocks of
// absent streams, and of streams with no budget, are padding.
struct DraftBlocksParams {
  Streams streams;
  const Cursor* cursors = nullptr;  // By slot.
  int mask_token = 0;
  Row* rows = nullptr;  // [streams.capacity * kBlockSize].
};

// A drafter's cell holds, for each KV head, a key and then a value. Its queries
// and keys are normalized per head, then rotated by pairs i and i + 64.
//
// One softmax covers a block and the pages before its root. Padding gives
// zeros. These bits may depend on the batch: they never decide a token.
struct DraftAttendParams {
  const Real* qkv = nullptr;  // [batch.size, heads + 2 * kv_heads, kHeadDim]:
                              // the queries, then keys and values as in a cell.
  Batch batch;
  int heads = 0;
  int kv_heads = 0;  // Divides `heads`.
  Norm query_norm;
  Norm key_norm;
  Rotary rotary;
  KvPool cache;
  int layer = 0;
  Real* out = nullptr;  // [batch.size, heads, kHeadDim].
  // If not 0, a row sees no page's token this many or more positions before
  // it. At least kBlockSize.
  int window = 0;
  const DraftVariant* variant = nullptr;
};

// Writes each row's context for every layer of the drafter to its cell.
struct StoreDraftKvParams {
  const Real* kv = nullptr;  // [batch.size, layers, KV heads, 2, kHeadDim].
  Batch batch;
  Norm key_norms;  // Weights [cache.layers, kHeadDim].
  Rotary rotary;
  KvPool cache;
};

// This rank's slice of the vocabulary.
struct Logits {
  const float* data = nullptr;  // [rows, tokens].
  int first_token = 0;
  int tokens = 0;  // A multiple of 16.
};

// Fills each stream's first listed() candidates at depth d from row d of its
// block, normalized over the whole vocabulary. Skips streams with no budget.
// A calibrated stream's are ranked and normalized with their SharedNoise added,
// which is then taken off again. Collective.
struct TopCandidatesParams {
  Logits logits;
  Streams streams;
  Candidates* candidates = nullptr;  // By stream.
  const Cursor* cursors = nullptr;   // By slot; read for calibrated streams.
};

// Bit t % 32 of a row's word t / 32 is set if it may choose token t.
struct TokenMasks {
  const uint32_t* bits = nullptr;  // [tree rows, words]. Null allows all.
  int words = 0;
};

// Chooses a token for position + 1 at each tree row that is not padding, as
// sampling.h describes. A row's output is its slot's and then its own path.
// Collective: every rank gets the same bits.
struct SampleParams {
  Logits logits;
  Batch batch;
  Streams streams;
  Choice* choices = nullptr;  // [batch.tree_rows].
  TokenStates states;
  TokenMasks masks;
};

struct ApplyPlanParams {
  const PageGrant* grants = nullptr;
  int grant_count = 0;
  const CursorReset* resets = nullptr;
  int reset_count = 0;
  PageTable page_table;
  Cursor* cursors = nullptr;  // By slot.
};

// Builds each stream's tree from its `budget` heaviest nodes, best first. A
// node weighs the sum of its log-probabilities, in FP64; ties go to the node
// that was queued first, and a sibling is queued before a child. With no budget
// the tree is its root, and the stream's candidates are not read. Those of a
// calibrated stream are first weighed, and sorted again.
struct BuildTreesParams {
  Streams streams;
  const Cursor* cursors = nullptr;         // By slot.
  const Candidates* candidates = nullptr;  // By stream.
  int depths = kMaxTreeDepth;
  Tree* trees = nullptr;           // By stream.
  DraftRecord* records = nullptr;  // By stream. May be null.
};

// Ranks the nodes of all trees by falling weight, then by stream and row, and
// cuts each tree down to its share of those that `pruning` keeps.
struct PruneTreesParams {
  Streams streams;
  const DraftRecord* records = nullptr;  // By stream.
  const Pruning* pruning = nullptr;
  Tree* trees = nullptr;  // By stream.
};

// Lays the trees end to end from row 0, pads them to batch.tree_rows, and
// appends the chunks, which fill the batch exactly. A root or a chunk's row
// writes its KV to its page. Any other row r writes to first_scratch_cell + r,
// so that a page never holds a rejected token.
struct PackRowsParams {
  Streams streams;
  const Cursor* cursors = nullptr;  // By slot.
  const Tree* trees = nullptr;      // By stream.
  const Chunk* chunks = nullptr;
  int chunk_count = 0;
  const int32_t* chunk_tokens = nullptr;  // Of all chunks, end to end.
  int first_scratch_cell = 0;
  Batch batch;
  int32_t* first_rows = nullptr;  // By stream: the batch row of its root.
};

// Walks each tree while a child holds the model's token, and moves the cursor
// to the bonus. A link outside [1, actual) ends its list, and no walk or list
// is followed further than a sound tree could go.
struct AcceptTreesParams {
  Streams streams;
  const Tree* trees = nullptr;          // By stream.
  const int32_t* first_rows = nullptr;  // By stream.
  const Choice* choices = nullptr;      // By batch row.
  Cursor* cursors = nullptr;            // By slot.
  Acceptance* acceptances = nullptr;    // By stream.
  Choice* emitted = nullptr;  // [streams, kBlockSize]: behind each `proposed`.
  TokenStates states;         // Counts what the adjusted streams emit.
};

// Copies the KV of each accepted row from scratch to the page of its position,
// in every layer of both pools.
struct CompactKvParams {
  Streams streams;
  Batch batch;
  const int32_t* first_rows = nullptr;      // By stream.
  const Acceptance* acceptances = nullptr;  // By stream.
  KvPool target;
  KvPool draft;
};

// Copies parts of pages, in every layer, out of a pool or into it.
struct MovePagesParams {
  static constexpr int kMostPages = 16;

  KvPool pool;
  int32_t pages[kMostPages] = {};
  int count = 0;
  int part_cells = kPageTokens;  // Divides the pool's share of a page.
  int first_part = 0;
  int parts = 1;
  Real* packed = nullptr;  // [parts, count, layers, part_cells, width].
  bool to_pool = false;

  KDTREE_PORTABLE int FirstCell(int index, int part) const {
    return pages[index] * pool.share.page_cells() +
           (first_part + part) * part_cells;
  }
};

// One rank's ordered queue of work. Not thread-safe.
class Ops {
 public:
  virtual ~Ops() = default;

  // Weights.
  virtual void PackExperts(const PackExpertsParams& params) = 0;
  virtual void FillRandom(const FillRandomParams& params) = 0;

  // Both models.
  virtual void Embed(const EmbedParams& params) = 0;
  virtual void Linear(const LinearParams& params) = 0;
  virtual void Mlp(const MlpParams& params) = 0;
  virtual void AllReduceAddNorm(const AddNormParams& params) = 0;

  // Whether sums of so many rows take long enough that it pays to compute the
  // batch as two halves, whose sums lag. The same on every rank.
  virtual bool PaysToLag(int /*rows*/) const { return false; }
  virtual void CatchUp() {}

  // Kimi. PlanAttention divides a batch's attention once, for all layers.
  virtual void PlanAttention(const Batch& batch, const KvShare& share) = 0;
  virtual void MlaProject(const MlaProjectParams& params) = 0;
  virtual void MlaAttend(const MlaAttendParams& params) = 0;
  virtual void Moe(const MoeParams& params) = 0;

  // DFlash.
  virtual void DraftBlocks(const DraftBlocksParams& params) = 0;
  virtual void DraftAttend(const DraftAttendParams& params) = 0;
  virtual void StoreDraftKv(const StoreDraftKvParams& params) = 0;
  virtual void TopCandidates(const TopCandidatesParams& params) = 0;

  // The step.
  virtual void ApplyPlan(const ApplyPlanParams& params) = 0;
  virtual void BuildTrees(const BuildTreesParams& params) = 0;
  virtual void PruneTrees(const PruneTreesParams& params) = 0;
  virtual void PackRows(const PackRowsParams& params) = 0;
  virtual void Sample(const SampleParams& params) = 0;
  virtual void AcceptTrees(const AcceptTreesParams& params) = 0;
  virtual void CompactKv(const CompactKvParams& params) = 0;

  // The host's tier of the cache. AllGather lays every rank's `mine` end to end
  // in `all`; its addresses and `bytes` are multiples of 16. It is collective.
  virtual void MovePages(const MovePagesParams& params) = 0;
  virtual void AllGather(const void* mine, void* all, size_t bytes) = 0;
};

}  // namespace kdtree
