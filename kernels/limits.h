#pragma once

#include <cstddef>

namespace kdtree {

// The largest shapes that one rank's ops will be given, from which a back end
// sizes the memory that it uses within an op. Widths are this rank's share.
struct OpLimits {
  int rows = 0;       // Of any batch, the drafter's included.
  int tree_rows = 0;  // That are sampled.
  int streams = 0;
  int context = 0;  // Beyond any position.
  int hidden = 0;
  int heads = 0;
  int kv_ranks = 1;    // Over which the latent cache is dealt out.
  int query_rank = 0;  // MlaWeights::query_rank().
  int mlp_width = 0;   // Dense, shared or the drafter's.
  int experts = 0;
  int expert_width = 0;
  int top_k = 0;
  int vocabulary = 0;
  int draft_heads = 0;  // 0 without a drafter.
  size_t quantized_weights =
      0;  // In the largest dense matrix that is not BF16.
};

}  // namespace kdtree
