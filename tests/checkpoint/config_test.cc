#include "engine/checkpoint/config.h"

#include <map>
#include <string>

#include "nlohmann/json.hpp"
#include "tests/checkpoint/scratch_dir.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using Json = nlohmann::json;

constexpr char kTarget[] = R"({
  "model_type": "kimi_k2", "hidden_size": 256, "num_hidden_layers": 4,
  "num_attention_heads": 8, "q_lora_rank": 128, "kv_lora_rank": 512,
  "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
  "intermediate_size": 768.0, "moe_intermediate_size": 512,
  "n_routed_experts": 16, "n_shared_experts": 2, "num_experts_per_tok": 6,
  "first_k_dense_replace": 1, "n_group": 1, "scoring_func": "sigmoid",
  "topk_method": "noaux_tc", "norm_topk_prob": true,
  "routed_scaling_factor": 2.5, "rms_norm_eps": 1e-5, "vocab_size": 1000,
  "max_position_embeddings": 4096, "rope_theta": 10000, "rope_scaling": null,
  "eos_token_id": 901, "temperature": 0.3, "top_k": 50,
  "quantization_config": {
    "quant_method": "compressed-tensors", "format": "pack-quantized",
    "config_groups": {"g": {"weights":
        {"type": "int", "num_bits": 4, "group_size": 32, "actorder": null}}}}
})";

constexpr char kDraft[] = R"({
  "model_type": "qwen3", "hidden_size": 256, "vocab_size": 1000,
  "num_hidden_layers": 2, "intermediate_size": 512, "num_attention_heads": 8,
  "num_key_value_heads": 4, "head_dim": 128, "block_size": 8,
  "num_target_layers": 4, "rms_norm_eps": 1e-6, "rope_theta": 50000,
  "dflash_config": {"mask_token_id": 998, "target_layer_ids": [3, 0]}
})";

// A JSON merge patch, and part of the message that refuses the result.
struct Refusal {
  const char* patch;
  const char* message;
};

std::string Patched(const char* config, const char* patch) {
  Json json = Json::parse(config);
  json.merge_patch(Json::parse(patch));
  return json.dump();
}

class ConfigTest : public testing::Test {
 protected:
  absl::StatusOr<TargetConfig> LoadText(const std::string& text) {
    dir_.Write("config.json", text);
    return LoadTargetConfig(dir_.path());
  }

  absl::StatusOr<TargetConfig> LoadTarget(const char* patch = "{}") {
    return LoadText(Patched(kTarget, patch));
  }

  absl::StatusOr<DraftConfig> LoadDraft(const char* patch = "{}") {
    ASSIGN_OR_RETURN(const TargetConfig target, LoadTarget());
    dir_.Write("draft/config.json", Patched(kDraft, patch));
    return LoadDraftConfig(dir_.path() / "draft", target);
  }

  ScratchDir dir_;
};

TEST_F(ConfigTest, ReadsEveryTargetField) {
  ASSERT_OK_AND_ASSIGN(const TargetConfig config, LoadTarget());
  EXPECT_EQ(config.hidden_size, 256);
  EXPECT_EQ(config.num_hidden_layers, 4);
  EXPECT_EQ(config.num_attention_heads, 8);
  EXPECT_EQ(config.q_lora_rank, 128);
  EXPECT_EQ(config.intermediate_size, 768);
  EXPECT_EQ(config.moe_intermediate_size, 512);
  EXPECT_EQ(config.n_routed_experts, 16);
  EXPECT_EQ(config.n_shared_experts, 2);
  EXPECT_EQ(config.num_experts_per_tok, 6);
  EXPECT_EQ(config.first_k_dense_replace, 1);
  EXPECT_EQ(config.vocab_size, 1000);
  EXPECT_EQ(config.max_position_embeddings, 4096);
  EXPECT_EQ(config.rms_norm_eps, 1e-5f);
  EXPECT_EQ(config.routed_scaling_factor, 2.5f);
  EXPECT_TRUE(config.norm_topk_prob);
  EXPECT_EQ(config.rope.rope_theta, 10000);
  EXPECT_FALSE(config.rope.yarn.has_value());
  EXPECT_EQ(config.tensor_prefix, "");
  EXPECT_THAT(config.eos_token_ids, ElementsAre(901));
  // The sampling keys of config.json are ignored.
  EXPECT_EQ(config.default_sampling.temperature, 1);
  EXPECT_EQ(config.default_sampling.top_k, 0);
}

TEST_F(ConfigTest, JoinsTheWrapperAndTheGenerationConfig) {
  dir_.Write("generation_config.json", R"({"eos_token_id": [903, 901],
      "temperature": 0.6, "top_p": 0.95, "top_k": 20})");
  const Json wrapper = {{"model_type", "kimi_k25"},
                        {"eos_token_id", 902},
                        {"text_config", Json::parse(kTarget)}};
  ASSERT_OK_AND_ASSIGN(const TargetConfig config, LoadText(wrapper.dump()));
  EXPECT_EQ(config.tensor_prefix, "language_model.");
  EXPECT_THAT(config.eos_token_ids, ElementsAre(901, 902, 903));
  EXPECT_EQ(config.default_sampling.temperature, 0.6f);
  EXPECT_EQ(config.default_sampling.top_p, 0.95f);
  EXPECT_EQ(config.default_sampling.top_k, 20);
}

TEST_F(ConfigTest, NoSamplingMeansGreedy) {
  dir_.Write("generation_config.json", R"({"do_sample": false})");
  ASSERT_OK_AND_ASSIGN(const TargetConfig config, LoadTarget());
  EXPECT_EQ(config.default_sampling.temperature, 0);
}

TEST_F(ConfigTest, RefusesABadGenerationConfig) {
  dir_.Write("generation_config.json", R"({"top_p": 0})");
  EXPECT_THAT(LoadTarget(), FailsWith("generation_config.json: top_p is 0"));
  dir_.Write("generation_config.json", R"({"repetition_penalty": 0})");
  EXPECT_THAT(LoadTarget(), FailsWith("repetition_penalty is 0"));
  dir_.Write("generation_config.json",
             R"({"repetition_penalty": 1.5, "min_p": 0.25})");
  ASSERT_OK_AND_ASSIGN(const TargetConfig penalized, LoadTarget());
  EXPECT_EQ(penalized.default_sampling.repetition_penalty, 1.5);
  EXPECT_EQ(penalized.default_sampling.min_p, 0.25);
  fs::remove(dir_.path() / "generation_config.json");
  fs::create_symlink("gone", dir_.path() / "generation_config.json");
  EXPECT_THAT(LoadTarget(), FailsWith("generation_config.json: No such file"));
}

TEST_F(ConfigTest, ReadsRopeParameters) {
  ASSERT_OK_AND_ASSIGN(const TargetConfig scaled, LoadTarget(R"({
      "rope_theta": null, "rope_parameters": {"rope_type": "yarn", "factor": 40,
      "rope_theta": 5e4, "original_max_position_embeddings": 2048,
      "beta_fast": 16, "beta_slow": 2, "mscale": 0.5, "mscale_all_dim": 0.25,
      "attention_factor": 1.5}})"));
  EXPECT_EQ(scaled.rope.rope_theta, 50000);
  EXPECT_THAT(scaled.rope.yarn, testing::Optional(testing::FieldsAre(
                                    40, 2048, 16, 2, 0.5, 0.25, 1.5)));

  ASSERT_OK_AND_ASSIGN(
      const TargetConfig plain,
      LoadTarget(R"({"rope_parameters": {"rope_type": "default"}})"));
  EXPECT_FALSE(plain.rope.yarn.has_value());
}

TEST_F(ConfigTest, RefusesAnUnsupportedTargetByKeyAndValue) {
  constexpr Refusal kRefusals[] = {
      {R"({"model_type": "llama"})", R"(config.json: model_type is "llama")"},
      {R"({"model_type": "kimi_k25"})", "text_config is missing"},
      {R"({"hidden_size": null})", "hidden_size is missing"},
      {R"({"hidden_size": "256"})", R"(hidden_size is "256")"},
      {R"({"hidden_size": 192})", "hidden_size is 192"},
      {R"({"hidden_size": 8320})", "hidden_size is 8320"},
      {R"({"num_hidden_layers": 2.5})", "num_hidden_layers is 2.5"},
      {R"({"vocab_size": 4294968296})", "vocab_size is 4294968296"},
      {R"({"q_lora_rank": 64})", "q_lora_rank is 64"},
      {R"({"kv_lora_rank": 256})", "kv_lora_rank is 256"},
      {R"({"qk_nope_head_dim": 64})", "qk_nope_head_dim is 64"},
      {R"({"qk_rope_head_dim": 32})", "qk_rope_head_dim is 32"},
      {R"({"v_head_dim": 64})", "v_head_dim is 64"},
      {R"({"moe_intermediate_size": 48})", "moe_intermediate_size is 48"},
      {R"({"n_routed_experts": 513})", "n_routed_experts is 513"},
      {R"({"n_routed_experts": 4})", "num_experts_per_tok is 6"},
      {R"({"num_experts_per_tok": 9})", "num_experts_per_tok is 9"},
      {R"({"first_k_dense_replace": 5})", "first_k_dense_replace is 5"},
      {R"({"n_group": 3})", "n_group is 3"},
      {R"({"n_group": 16})", "n_group is 16"},
      {R"({"n_group": 8})", "topk_group is missing"},
      {R"({"n_group": 8, "topk_group": 2})", "topk_group is 2"},
      {R"({"index_topk": 2048})", "index_topk is 2048"},
      {R"({"n_group": []})", "n_group is []"},
      {R"({"scoring_func": "softmax"})", R"(scoring_func is "softmax")"},
      {R"({"topk_method": "greedy"})", R"(topk_method is "greedy")"},
      {R"({"hidden_act": "gelu"})", R"(hidden_act is "gelu")"},
      {R"({"moe_layer_freq": 2})", "moe_layer_freq is 2"},
      {R"({"attention_bias": true})", "attention_bias is true"},
      {R"({"tie_word_embeddings": true})", "tie_word_embeddings is true"},
      {R"({"torch_dtype": "float16"})", R"(torch_dtype is "float16")"},
      {R"({"rms_norm_eps": 0})", "rms_norm_eps is 0"},
      {R"({"eos_token_id": [1, 1000]})", "eos_token_id is [1,1000]"},
      {R"({"rope_interleave": false})", "rope_interleave is false"},
      {R"({"rope_scaling": {"type": "linear"}})",
       R"(rope_scaling.type is "linear")"},
      {R"({"rope_scaling": {"type": "yarn"}})",
       "rope_scaling.factor is missing"},
      {R"({"quantization_config": {"quant_method": "awq"}})",
       R"(quant_method is "awq")"},
      {R"({"quantization_config": {"quant_method": "fp8"}})",
       "weight_block_size is missing"},
      {R"({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}})",
       R"(fmt is "e5m2")"},
      {R"({"quantization_config":
           {"quant_method": "fp8", "weight_block_size": [1, 128]}})",
       "weight_block_size is [1,128]"},
      {R"({"quantization_config":
           {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}})",
       R"(quant_algo is "NVFP4_AWQ")"},
      {R"({"quantization_config":
           {"quant_method": "modelopt", "quant_algo": "NVFP4"}})",
       R"(weights.type is "int")"},
      {R"({"quantization_config": {"format": "mxfp4-pack-quantized"}})",
       R"(quantization_config.format is "mxfp4-pack-quantized")"},
      {R"({"quantization_config": {"config_groups": {"g": null}}})",
       "config_groups is {}"},
  };
  for (const auto& [patch, message] : kRefusals) {
    EXPECT_THAT(LoadTarget(patch), FailsWith(message));
  }
}

TEST_F(ConfigTest, RefusesOtherWeightFormats) {
  const Json others = {{"type", "float"},    {"num_bits", 8},
                       {"group_size", 128},  {"strategy", "channel"},
                       {"symmetric", false}, {"actorder", "group"}};
  for (const auto& other : others.items()) {
    Json config = Json::parse(kTarget);
    config["quantization_config"]["config_groups"]["g"]["weights"]
          [other.key()] = other.value();
    EXPECT_THAT(
        LoadText(config.dump()),
        FailsWith("weights." + other.key() + " is " + other.value().dump()));
  }
}

TEST_F(ConfigTest, AcceptsAByteOrderMarkAndCrlf) {
  ASSERT_OK(LoadText(std::string("\uFEFF\r\n") + kTarget + "\r\n\r\n"));
}

TEST_F(ConfigTest, RefusesAFileThatIsNotSettings) {
  EXPECT_THAT(LoadTargetConfig(dir_.path()),
              FailsWith("config.json: No such file"));
  EXPECT_THAT(LoadText(""), FailsWith("config.json: not JSON"));
  EXPECT_THAT(LoadText("{\n\"a\": 1,\n}"), FailsWith("line 3"));
  EXPECT_THAT(LoadText("[]"), FailsWith("not a JSON object"));
  EXPECT_THAT(LoadText(R"({"a": 1, "a": 2})"), FailsWith(R"("a" is repeated)"));
  EXPECT_THAT(LoadText(std::string(1 << 20, '[')),
              FailsWith("nested more than"));
  fs::create_directories(dir_.path() / "odd/config.json");
  EXPECT_THAT(LoadTargetConfig(dir_.path() / "odd"),
              FailsWith("not a regular file"));
}

TEST_F(ConfigTest, ReadsEveryDraftField) {
  ASSERT_OK_AND_ASSIGN(const DraftConfig config, LoadDraft());
  EXPECT_EQ(config.num_hidden_layers, 2);
  EXPECT_EQ(config.intermediate_size, 512);
  EXPECT_EQ(config.num_attention_heads, 8);
  EXPECT_EQ(config.num_key_value_heads, 4);
  EXPECT_EQ(config.rms_norm_eps, 1e-6f);
  EXPECT_EQ(config.rope.rope_theta, 50000);
  EXPECT_EQ(config.mask_token_id, 998);
  EXPECT_THAT(config.target_layer_ids, ElementsAre(3, 0));
}

TEST_F(ConfigTest, Scenario5_5_RefusesADrafterOfAnotherModel) {
  constexpr Refusal kRefusals[] = {
      {R"({"dflash_config": null})",
       "draft/config.json: dflash_config is missing"},
      {R"({"dflash_config": {"target_layer_ids": null}})",
       "target_layer_ids is missing"},
      {R"({"dflash_config": {"target_layer_ids": []}})",
       "target_layer_ids is []"},
      {R"({"dflash_config": {"target_layer_ids": [1, 1]}})",
       "target_layer_ids is [1,1]"},
      {R"({"dflash_config": {"target_layer_ids": [1, 4]}})",
       "target_layer_ids is [1,4], but each value must be an integer from 0 to "
       "3"},
      {R"({"dflash_config": {"mask_token_id": 1000}})",
       "mask_token_id is 1000"},
      {R"({"hidden_size": 128})",
       "hidden_size is 128, but the target model has 256"},
      {R"({"vocab_size": 999})",
       "vocab_size is 999, but the target model has 1000"},
      {R"({"num_target_layers": 61})", "num_target_layers is 61"},
  };
  for (const auto& [patch, message] : kRefusals) {
    EXPECT_THAT(LoadDraft(patch), FailsWith(message));
  }
}

TEST_F(ConfigTest, RefusesAnUnsupportedDrafterByKeyAndValue) {
  constexpr Refusal kRefusals[] = {
      {R"({"model_type": "llama"})", R"(model_type is "llama")"},
      {R"({"head_dim": 64})", "head_dim is 64"},
      {R"({"block_size": 16})", "block_size is 16"},
      {R"({"num_key_value_heads": 3})", "num_attention_heads is 8"},
      {R"({"num_key_value_heads": 0})", "num_key_value_heads is 0"},
      {R"({"layer_types": ["full_attention", "linear_attention"]})",
       R"(layer_types is ["full_attention","linear_attention"])"},
      {R"({"layer_types": ["full_attention"]})", "an entry for each layer"},
      {R"({"layer_types": ["full_attention", "sliding_attention"]})",
       "sliding_window is"},
      {R"({"use_sliding_window": true})", "use_sliding_window is true"},
      {R"({"dflash_config": {"causal": true}})", "causal is true"},
  };
  for (const auto& [patch, message] : kRefusals) {
    EXPECT_THAT(LoadDraft(patch), FailsWith(message));
  }
}

TEST_F(ConfigTest, ReadsTheDraftersSlidingLayers) {
  ASSERT_OK_AND_ASSIGN(const DraftConfig config, LoadDraft(R"({
      "layer_types": ["full_attention", "sliding_attention"],
      "sliding_window": 2048, "dflash_config": {"causal": true}})"));
  EXPECT_EQ(config.sliding_layers, std::set{1});
  EXPECT_EQ(config.sliding_window, 2048);
  EXPECT_EQ(config.causal, true);
}

TEST(PublishedConfigTest, LoadsTheInt4Models) {
  SKIP_WITHOUT_CONFORMANCE_DATA();
  struct Model {
    const char* name;
    const char* tensor_prefix;
    double beta_fast;
    int32_t end_token;
  };
  constexpr Model kModels[] = {
      {"Kimi-K2-Thinking", "", 1, 163586},
      {"Kimi-K2.5", "language_model.", 32, 163585},
      {"Kimi-K2.6", "language_model.", 32, 163586},
      {"Kimi-K2.7-Code", "language_model.", 32, 163586},
  };
  for (const Model& model : kModels) {
    SCOPED_TRACE(model.name);
    ASSERT_OK_AND_ASSIGN(
        const TargetConfig config,
        LoadTargetConfig(ConformanceData() / "configs" / model.name));
    EXPECT_EQ(config.hidden_size, 7168);
    EXPECT_EQ(config.num_hidden_layers, 61);
    EXPECT_EQ(config.n_routed_experts, 384);
    EXPECT_EQ(config.routed_scaling_factor, 2.827f);
    EXPECT_EQ(config.rope.rope_theta, 50000);
    EXPECT_THAT(config.rope.yarn,
                testing::Optional(testing::FieldsAre(64, 4096, model.beta_fast,
                                                     1, 1, 1, std::nullopt)));
    EXPECT_EQ(config.tensor_prefix, model.tensor_prefix);
    EXPECT_THAT(config.eos_token_ids, ElementsAre(model.end_token));
  }
}

TEST(PublishedConfigTest, ForecastsEachMatrixsFormat) {
  SKIP_WITHOUT_CONFORMANCE_DATA();
  using enum Format;
  // Of attention, the dense layer, a shared expert and a routed one.
  const std::map<std::string, std::vector<Format>> formats = {
      {"DeepSeek-V3", {kFp8, kFp8, kFp8, kFp8}},
      {"DeepSeek-V3.1", {kFp8, kFp8, kFp8, kFp8}},
      {"Kimi-K2-Instruct", {kFp8, kFp8, kFp8, kFp8}},
      {"Kimi-K2-Instruct-0905", {kFp8, kFp8, kFp8, kFp8}},
      {"Kimi-K2.6", {kBf16, kBf16, kBf16, kInt4}},
      {"Kimi-K2.5-NVFP4", {kBf16, kNvfp4, kNvfp4, kNvfp4}},
      {"Kimi-K2.6-NVFP4", {kBf16, kBf16, kBf16, kNvfp4}},
      {"Kimi-K2.7-Code-NVFP4", {kBf16, kBf16, kBf16, kNvfp4}},
  };
  for (const auto& [name, want] : formats) {
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(
        const TargetConfig config,
        LoadTargetConfig(ConformanceData() / "configs" / name));
    std::vector<Format> got;
    for (const std::string module :
         {"10.self_attn.kv_a_proj_with_mqa", "0.mlp.up_proj",
          "10.mlp.shared_experts.up_proj", "10.mlp.experts.0.up_proj"}) {
      got.push_back(
          config.quantization.Of("model.layers." + module + ".weight"));
    }
    EXPECT_EQ(got, want);
    EXPECT_EQ(config.quantization.Of("model.layers.10.mlp.gate.weight"), kBf16);
    EXPECT_EQ(config.quantization.Of("lm_head.weight"), kBf16);
    EXPECT_TRUE(config.rope.yarn.has_value());
    EXPECT_EQ(config.topk_group, name.starts_with("DeepSeek") ? 4 : 1);
  }
}

TEST(PublishedConfigTest, LoadsTheDrafters) {
  SKIP_WITHOUT_CONFORMANCE_DATA();
  ASSERT_OK_AND_ASSIGN(
      const TargetConfig target,
      LoadTargetConfig(ConformanceData() / "configs/Kimi-K2.6"));
  struct Drafter {
    const char* file;
    float epsilon;
    bool yarn;
  };
  for (const Drafter& drafter : {Drafter{"kimi-k2.6-dflash.json", 1e-6f, false},
                                 {"kimi-k2.7-code-dflash.json", 1e-5f, true}}) {
    SCOPED_TRACE(drafter.file);
    const ScratchDir dir;
    fs::copy_file(ConformanceData() / "drafters" / drafter.file,
                  dir.path() / "config.json");
    ASSERT_OK_AND_ASSIGN(const DraftConfig config,
                         LoadDraftConfig(dir.path(), target));
    EXPECT_EQ(config.num_hidden_layers, 6);
    EXPECT_EQ(config.rms_norm_eps, drafter.epsilon);
    EXPECT_EQ(config.rope.yarn.has_value(), drafter.yarn);
    EXPECT_EQ(config.mask_token_id, 163838);
    EXPECT_THAT(config.target_layer_ids, ElementsAre(1, 12, 24, 35, 47, 58));
  }
}

}  // namespace
}  // namespace kdtree
