#include "engine/checkpoint/config.h"

#include <algorithm>
#include <limits>
#include <set>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/file.h"
#include "base/settings.h"
#include "base/status.h"
#include "kernels/types.h"

namespace kdtree {
namespace {

// Far above any real model, and low enough that widths made of them fit an int.
constexpr int kMaxLayers = 1 << 10;
constexpr int kMaxHeads = 1 << 10;
constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxVocabulary = 1 << 24;
constexpr int kMaxPositions = 1 << 24;

YarnConfig ReadYarn(const Settings& scaling) {
  YarnConfig yarn = {
      .factor = scaling.Number("factor", 1, 1e6),
      .original_max_position_embeddings = scaling.Integer(
          "original_max_position_embeddings", {1, kMaxPositions}),
  };
  const auto read_if_set = [&](std::string_view key, double min, auto& field) {
    if (scaling.Has(key)) field = scaling.Number(key, min, 1e6);
  };
  read_if_set("beta_slow", 1e-6, yarn.beta_slow);
  read_if_set("beta_fast", yarn.beta_slow, yarn.beta_fast);
  read_if_set("mscale", 0, yarn.mscale);
  read_if_set("mscale_all_dim", 0, yarn.mscale_all_dim);
  read_if_set("attention_factor", 1e-6, yarn.attention_factor);
  scaling.RequireIfSet("truncate", {true});
  return yarn;
}

RopeConfig ReadRope(const Settings& model) {
  const auto read_theta = [](const Settings& holder) {
    holder.RequireIfSet("partial_rotary_factor", {1});
    return holder.Number("rope_theta", 2, 1e12);
  };
  // Transformers 5 renamed the object and moved rope_theta into it.
  const std::string_view key =
      model.Has("rope_parameters") ? "rope_parameters" : "rope_scaling";
  if (!model.Has(key)) return {.rope_theta = read_theta(model)};

  const Settings scaling = model.Object(key);
  RopeConfig rope = {
      .rope_theta = read_theta(scaling.Has("rope_theta") ? scaling : model)};
  const std::string_view type = scaling.Has("type") ? "type" : "rope_type";
  scaling.Require(type, {"yarn", "default"});
  const std::string kind = scaling.String(type);
  scaling.RequireIfSet("rope_type", {kind});
  if (kind == "yarn") rope.yarn = ReadYarn(scaling);
  return rope;
}

// What the target and the drafter have in common.
void RequirePlainLayers(const Settings& model) {
  model.RequireIfSet("hidden_act", {"silu"});
  model.RequireIfSet("attention_bias", {false});
  model.RequireIfSet("dtype", {"bfloat16"});
  model.RequireIfSet("torch_dtype", {"bfloat16"});
}

float ReadEpsilon(const Settings& model) {
  return static_cast<float>(model.Number("rms_norm_eps", 1e-30, 1));
}

void RequireKimiNetwork(const Settings& model) {
  RequirePlainLayers(model);
  model.Require("scoring_func", {"sigmoid"});
  model.Require("topk_method", {"noaux_tc"});
  if (model.Has("index_topk")) {
    model.Refuse("index_topk", "sparse attention is not supported");
  }
  model.RequireIfSet("moe_layer_freq", {1});
  model.RequireIfSet("tie_word_embeddings", {false});
  model.RequireIfSet("rope_interleave", {true});
  model.Require("kv_lora_rank", {kLatentDim});
  model.Require("qk_nope_head_dim", {kHeadDim});
  model.Require("qk_rope_head_dim", {kRopeDim});
  model.Require("v_head_dim", {kHeadDim});
}

TargetConfig ReadKimiNetwork(const Settings& model) {
  const int layers = model.Integer("num_hidden_layers", {1, kMaxLayers});
  const int experts = model.Integer("n_routed_experts", {1, 512});
  return {
      .hidden_size = model.Integer("hidden_size", {128, 8192, 128}),
      .num_hidden_layers = layers,
      .num_attention_heads =
          model.Integer("num_attention_heads", {1, kMaxHeads}),
      .q_lora_rank = model.Has("q_lora_rank")
                         ? model.Integer("q_lora_rank", {128, kMaxWidth, 128})
                         : 0,
      .intermediate_size = model.Integer("intermediate_size", {1, kMaxWidth}),
      .moe_intermediate_size = model.Integer(
          "moe_intermediate_size", {kInt4Group, kMaxWidth, kInt4Group}),
      .n_routed_experts = experts,
      .n_shared_experts = model.Integer("n_shared_experts", {1, 512}),
      .num_experts_per_tok =
          model.Integer("num_experts_per_tok", {1, std::min(experts, 8)}),
      .first_k_dense_replace =
          model.Integer("first_k_dense_replace", {0, layers}),
      .vocab_size = model.Integer("vocab_size", {1, kMaxVocabulary}),
      .max_position_embeddings =
          model.Integer("max_position_embeddings", {2, kMaxPositions}),
      .rms_norm_eps = ReadEpsilon(model),
      .routed_scaling_factor =
          static_cast<float>(model.Number("routed_scaling_factor", 0, 1e6)),
      .norm_topk_prob = model.Bool("norm_topk_prob"),
      .rope = ReadRope(model),
  };
}

void ReadExpertGroups(const Settings& model, TargetConfig& config) {
  config.n_group = model.Integer("n_group", {1, 32});
  if (config.n_group <= 1) return;
  const int size = config.n_routed_experts / config.n_group;
  if (size < 2 || size * config.n_group != config.n_routed_experts) {
    model.Refuse("n_group",
                 "must cut n_routed_experts into equal groups of two or more");
    return;
  }
  config.topk_group = model.Integer(
      "topk_group",
      {CeilDiv(config.num_experts_per_tok, size), config.n_group});
}

// Says what is missing for the successors that people are likely to try.
void RefuseKnownRelatives(const Settings& top) {
  const std::string type =
      top.Has("model_type") ? top.String("model_type") : "";
  if (type == "kimi_k3" || type == "kimi_linear") {
    top.Refuse("model_type", "its linear attention is not supported");
  } else if (type == "deepseek_v32") {
    top.Refuse("model_type",
               "its sparse attention (index_topk) is not supported");
  }
}

void AddEndTokens(const Settings& settings, TargetConfig& config) {
  if (!settings.Has("eos_token_id")) return;
  std::set<int32_t> ids(config.eos_token_ids.begin(),
                        config.eos_token_ids.end());
  for (int id : settings.Integers("eos_token_id", {0, config.vocab_size - 1})) {
    ids.insert(id);
  }
  config.eos_token_ids.assign(ids.begin(), ids.end());
}

Sampling ReadSampling(const Settings& generation) {
  Sampling sampling;
  if (generation.Has("temperature")) {
    sampling.temperature =
        static_cast<float>(generation.Number("temperature", 0, 1e6));
  }
  if (generation.Has("top_p")) {
    sampling.top_p = static_cast<float>(generation.Number("top_p", 1e-30, 1));
  }
  if (generation.Has("top_k")) {
    sampling.top_k =
        generation.Integer("top_k", {0, std::numeric_limits<int>::max()});
  }
  if (generation.Has("do_sample") && !generation.Bool("do_sample")) {
    sampling.temperature = 0;
  }
  if (generation.Has("min_p")) {
    sampling.min_p = static_cast<float>(generation.Number("min_p", 0, 1));
  }
  if (generation.Has("repetition_penalty")) {
    sampling.repetition_penalty =
        static_cast<float>(generation.Number("repetition_penalty", 0.01, 100));
  }
  return sampling;
}

void RequireDFlashNetwork(const Settings& model, const Settings& dflash) {
  model.Require("model_type", {"qwen3"});
  RequirePlainLayers(model);
  model.Require("head_dim", {kHeadDim});
  (dflash.Has("block_size") ? dflash : model)
      .Require("block_size", {kBlockSize});
}

void ReadSlidingLayers(const Settings& model, const Settings& dflash,
                       DraftConfig& config) {
  if (model.Has("layer_types")) {
    model.Require("layer_types", {"full_attention", "sliding_attention"});
    const std::vector<std::string> types = model.Strings("layer_types");
    if (std::ssize(types) != config.num_hidden_layers) {
      model.Refuse("layer_types", "must have an entry for each layer");
    }
    for (int i = 0; i < std::ssize(types); ++i) {
      if (types[i] == "sliding_attention") config.sliding_layers.insert(i);
    }
  } else {
    model.RequireIfSet("use_sliding_window", {false});
  }
  const bool slides = !config.sliding_layers.empty();
  if (slides) {
    config.sliding_window =
        model.Integer("sliding_window", {kBlockSize, 1 << 30});
  }
  for (const auto& [settings, key] : {std::pair(&model, "is_causal"),
                                      {&dflash, "is_causal"},
                                      {&dflash, "causal"}}) {
    if (!slides) settings->RequireIfSet(key, {false});
    if (settings->Has(key)) config.causal = settings->Bool(key);
  }
}

void RequireSameAsTarget(const Settings& model, std::string_view key,
                         int target_value) {
  if (model.Integer(key, {1, kMaxVocabulary}) != target_value) {
    model.Refuse(key, absl::StrCat("the target model has ", target_value));
  }
}

std::vector<int> ReadTaps(const Settings& dflash, const TargetConfig& target) {
  std::vector<int> taps =
      dflash.Integers("target_layer_ids", {0, target.num_hidden_layers - 1});
  if (taps.empty() ||
      std::set<int>(taps.begin(), taps.end()).size() < taps.size()) {
    dflash.Refuse("target_layer_ids",
                  "must list at least one layer, each once");
  }
  return taps;
}

}  // namespace

absl::StatusOr<TargetConfig> LoadTargetConfig(
    const std::filesystem::path& dir) {
  ASSIGN_OR_RETURN(const Settings top, Settings::Read(dir / "config.json"));
  RefuseKnownRelatives(top);
  top.Require("model_type", {"kimi_k25", "kimi_k2", "deepseek_v3"});
  const bool wrapped = top.String("model_type") == "kimi_k25";
  const Settings model = wrapped ? top.Object("text_config") : top;
  model.Require("model_type", {"kimi_k2", "deepseek_v3"});
  top.RequireIfSet("tie_word_embeddings", {false});
  RequireKimiNetwork(model);

  TargetConfig config = ReadKimiNetwork(model);
  if (wrapped) config.tensor_prefix = "language_model.";
  config.quantization = Quantization::Read(
      top.Has("quantization_config") ? top : model, config.tensor_prefix);
  ReadExpertGroups(model, config);
  AddEndTokens(top, config);
  AddEndTokens(model, config);
  RETURN_IF_ERROR(top.status());

  if (const auto path = dir / "generation_config.json"; IsListed(path)) {
    ASSIGN_OR_RETURN(const Settings generation, Settings::Read(path));
    AddEndTokens(generation, config);
    config.default_sampling = ReadSampling(generation);
    RETURN_IF_ERROR(generation.status());
  }
  return config;
}

absl::StatusOr<DraftConfig> LoadDraftConfig(const std::filesystem::path& dir,
                                            const TargetConfig& target) {
  ASSIGN_OR_RETURN(const Settings model, Settings::Read(dir / "config.json"));
  const Settings dflash = model.Object("dflash_config");
  RequireDFlashNetwork(model, dflash);
  RequireSameAsTarget(model, "hidden_size", target.hidden_size);
  RequireSameAsTarget(model, "vocab_size", target.vocab_size);
  if (model.Has("num_target_layers")) {
    RequireSameAsTarget(model, "num_target_layers", target.num_hidden_layers);
  }

  const int kv_heads = model.Integer("num_key_value_heads", {1, kMaxHeads});
  DraftConfig config = {
      .num_hidden_layers = model.Integer("num_hidden_layers", {1, kMaxLayers}),
      .intermediate_size = model.Integer("intermediate_size", {1, kMaxWidth}),
      .num_attention_heads =
          model.Integer("num_attention_heads", {kv_heads, kMaxHeads, kv_heads}),
      .num_key_value_heads = kv_heads,
      .rms_norm_eps = ReadEpsilon(model),
      .rope = ReadRope(model),
      .mask_token_id =
          dflash.Integer("mask_token_id", {0, target.vocab_size - 1}),
      .target_layer_ids = ReadTaps(dflash, target),
  };
  ReadSlidingLayers(model, dflash, config);
  RETURN_IF_ERROR(model.status());
  return config;
}

}  // namespace kdtree
