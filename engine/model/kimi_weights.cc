// Kimi's tensors, and each rank's slice of them.
#include <cmath>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/checkpoint/rope.h"
#include "engine/model/kimi.h"
#include "engine/model/manifest.h"

namespace kdtree {
namespace {

std::string LayerPrefix(int layer) {
  return absl::StrCat("model.layers.", layer, ".");
}

class KimiDescriber {
 public:
  KimiDescriber(const TargetConfig& config, Shard shard,
                ManifestWriter& manifest)
      : config_(config), shard_(shard), manifest_(manifest) {}

  KimiWeights Model() {
    const Rope rope = MakeRope(config_.rope, kRopeDim);
    KimiWeights weights = {
        .vocabulary = Tables(),
        .rotary = manifest_.AddRotary(rope),
        .attention_scale = rope.softmax_gain / std::sqrt(float{kQueryDim}),
        .first_norm = NormBefore(0)};
    for (int i = 0; i < config_.num_hidden_layers; ++i) {
      weights.layers.push_back(Layer(i));
    }
    return weights;
  }

 private:
  int hidden() const { return config_.hidden_size; }

  Vocabulary Tables() {
    const Range tokens = shard_.Of(config_.vocab_size);
    const auto table = [&](const char* name) {
      return Slice::OfMatrix(name, config_.vocab_size, hidden()).Rows(tokens);
    };
    // An embedding's input is a single 1, so this gives it values of size 1.
    const float gain = std::sqrt(static_cast<float>(hidden()));
    return {.first_token = tokens.first,
            .embedding =
                manifest_.AddMatrix(table("model.embed_tokens.weight"), gain),
            .lm_head = manifest_.AddMatrix(table("lm_head.weight"))};
  }

  Norm HiddenNorm(const std::string& name) {
    return manifest_.AddNorm(name + ".weight", hidden(), config_.rms_norm_eps);
  }

  Norm NormBefore(int layer) {
    return HiddenNorm(layer < config_.num_hidden_layers
                          ? LayerPrefix(layer) + "input_layernorm"
                          : "model.norm");
  }

  KimiLayer Layer(int index) {
    const std::string prefix = LayerPrefix(index);
    const int values = config_.num_attention_heads * kHeadDim;
    const Slice out =
        Slice::OfMatrix(prefix + "self_attn.o_proj.weight", hidden(), values)
            .Columns(shard_.Of(values));
    KimiLayer layer = {
        .attention = Attention(prefix + "self_attn."),
        .attention_out = manifest_.AddMatrix(out, kResidualGain),
        .ffn_norm = HiddenNorm(prefix + "post_attention_layernorm")};
    if (index < config_.first_k_dense_replace) {
      layer.ffn = Mlp(prefix + "mlp.", config_.intermediate_size);
    } else {
      layer.ffn = Moe(prefix + "mlp.");
    }
    layer.next_norm = NormBefore(index + 1);
    return layer;
  }

  MlaWeights Attention(const std::string& prefix) {
    const auto matrix = [&](const char* name, int rows, int cols) {
      return Slice::OfMatrix(prefix + name + ".weight", rows, cols);
    };
    const auto norm = [&](const char* name, int size) {
      return manifest_
          .AddNorm(prefix + name + ".weight", size, kLatentNormEpsilon)
          .weight;
    };
    const int all_heads = config_.num_attention_heads;
    const int query_rank = config_.q_lora_rank;
    const Range heads = shard_.Of(all_heads);

    // kv_b_proj holds, for each head, the rows of its key and then its value.
    const Slice kv = matrix("kv_b_proj", all_heads * 2 * kHeadDim, kLatentDim);
    std::vector<Slice> keys;
    std::vector<Slice> values;
    for (int head = heads.first; head < heads.first + heads.count; ++head) {
      keys.push_back(kv.Rows({2 * head * kHeadDim, kHeadDim}).Transposed());
      values.push_back(kv.Rows({(2 * head + 1) * kHeadDim, kHeadDim}));
    }
    const int queries = all_heads * kQueryDim;
    const auto my_queries = [&](const char* name, int cols) {
      return matrix(name, queries, cols).Rows(shard_.Of(queries));
    };
    const Slice query_input = query_rank > 0
                                  ? matrix("q_a_proj", query_rank, hidden())
                                  : my_queries("q_proj", hidden());
    MlaWeights weights = {.heads = heads.count,
                          .down = manifest_.AddMatrix(Stack(
                              {query_input, matrix("kv_a_proj_with_mqa",
                                                   kMlaCellDim, hidden())})),
                          .latent_norm = norm("kv_a_layernorm", kLatentDim)};
    if (query_rank > 0) {
      weights.query_norm = norm("q_a_layernorm", query_rank);
      weights.query_up =
          manifest_.AddMatrix(my_queries("q_b_proj", query_rank));
    }
    weights.key_up = manifest_.AddBf16Matrix(Stack(keys));
    weights.value_up = manifest_.AddBf16Matrix(Stack(values));
    return weights;
  }

  MlpWeights Mlp(const std::string& prefix, int width) {
    return manifest_.AddMlp(SliceMlp(prefix, hidden(), width, shard_));
  }

  MoeWeights Moe(const std::string& prefix) {
    const int experts = config_.n_routed_experts;
    const int width = config_.moe_intermediate_size;
    return {
        .router = manifest_.AddMatrix(
            Slice::OfMatrix(prefix + "gate.weight", experts, hidden())),
        .bias =
            manifest_.AddBias(prefix + "gate.e_score_correction_bias", experts),
        .top_k = config_.num_experts_per_tok,
        .normalize = config_.norm_topk_prob,
        .scale = config_.routed_scaling_factor,
        .routed = manifest_.AddExperts(prefix + "experts.", experts,
                                       SliceMlp("", hidden(), width, shard_)),
        .shared =
            Mlp(prefix + "shared_experts.", width * config_.n_shared_experts),
        .groups = config_.n_group,
        .top_groups = config_.topk_group};
  }

  const TargetConfig& config_;
  Shard shard_;
  ManifestWriter& manifest_;
};

}  // namespace

absl::Status CheckKimiSplit(const TargetConfig& config, Shard shard) {
  RETURN_IF_ERROR(
      shard.CheckSplit("num_attention_heads", config.num_attention_heads, 1));
  RETURN_IF_ERROR(
      shard.CheckSplit("vocab_size", config.vocab_size, kMatrixRowUnit));
  if (config.first_k_dense_replace > 0) {
    RETURN_IF_ERROR(shard.CheckSplit("intermediate_size",
                                     config.intermediate_size, kMatrixColUnit));
  }
  if (config.first_k_dense_replace < config.num_hidden_layers) {
    RETURN_IF_ERROR(shard.CheckSplit("moe_intermediate_size",
                                     config.moe_intermediate_size, kInt4Group));
  }
  return absl::OkStatus();
}

KimiWeights DescribeKimi(const TargetConfig& config, Shard shard,
                         ManifestWriter& manifest) {
  return KimiDescriber(config, shard, manifest).Model();
}

}  // namespace kdtree
