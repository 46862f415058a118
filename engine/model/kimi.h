// Kimi K2: multi-head latent attention, with routed and shared experts.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "engine/checkpoint/config.h"
#include "engine/model/pass.h"
#include "engine/model/shard.h"
#include "kernels/ops.h"

namespace kdtree {

class ManifestWriter;

struct KimiLayer {
  MlaWeights attention;
  Matrix attention_out;
  Norm ffn_norm;
  std::variant<MlpWeights, MoeWeights> ffn;
  Norm next_norm;  // The next layer's input norm, or the model's final norm.
};

// One rank's share.
struct KimiWeights {
  Vocabulary vocabulary;
  Rotary rotary;
  float attention_scale = 0;
  Norm first_norm;
  std::vector<KimiLayer> layers;
};

// Refuses, by name, a size that cannot be split over these ranks.
absl::Status CheckKimiSplit(const TargetConfig& config, Shard shard);

// Tensor names leave out config.tensor_prefix. REQUIRES: CheckKimiSplit passes.
KimiWeights DescribeKimi(const TargetConfig& config, Shard shard,
                         ManifestWriter& manifest);

// Writes the KV of every row, and leaves the final hidden states in pass.a.x:
// the trees', and if `outputs_chunks` the others. There is one pass, or there
// are two halves that take turns; the first has no trees, and must not need the
// KV of the second. `taps` has one element for each layer, or none. Collective.
void RunKimi(std::span<const Pass> passes, const KimiWeights& w, KvPool cache,
             std::span<const Tap> taps, bool outputs_chunks = false);

}  // namespace kdtree
