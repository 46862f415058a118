// DFlash: a small transformer that fills in a block of masked tokens at once,
// attending to context that it makes from the target's hidden states.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "engine/checkpoint/config.h"
#include "engine/model/pass.h"
#include "engine/model/shard.h"
#include "kernels/ops.h"

namespace kdtree {

class Checkpoint;
class ManifestWriter;

struct DflashLayer {
  Matrix qkv;  // The queries, then a key and a value for each KV head.
  Norm query_norm;
  Norm key_norm;
  int window = 0;  // 0 for full attention.
  Matrix attention_out;
  Norm mlp_norm;
  MlpWeights mlp;
  Norm next_norm;  // The next layer's input norm, or the model's final norm.
};

// One rank's share.
struct DflashWeights {
  int heads = 0;
  int kv_heads = 0;
  Rotary rotary;

  // The context pass.
  Matrix fc;  // This rank's columns of each tap, side by side.
  Norm context_norm;
  Matrix context_kv;  // Every layer's keys and values, for a single product.
  Norm context_key_norms;

  // The block pass.
  Norm first_norm;
  std::vector<DflashLayer> layers;
};

// Refuses, by name, a size that cannot be split over these ranks.
absl::Status CheckDflashSplit(const DraftConfig& config, int hidden,
                              Shard shard);

// REQUIRES: CheckDflashSplit passes.
DflashWeights DescribeDflash(const DraftConfig& config, int hidden, Shard shard,
                             ManifestWriter& manifest);

// What this checkpoint puts before the names that DescribeDflash gives.
std::string DflashTensorPrefix(const Checkpoint& checkpoint);

// For each of the target's layers, what it must leave in Activations::taps for
// fc.
std::vector<Tap> DflashTaps(const DraftConfig& config,
                            const TargetConfig& target, Shard shard);

// Turns the taps of the rows that the target has just run into their cells of
// `cache`. Overwrites x. Collective.
void RunDflashContext(const Pass& pass, const DflashWeights& w, KvPool cache);

// Leaves in x the final hidden state of each row of each block. Collective.
void RunDflashBlocks(const Pass& pass, const DflashWeights& w,
                     const Vocabulary& vocabulary, KvPool cache,
                     const DraftVariant* variant);

}  // namespace kdtree
