#include "engine/start/draft_variants.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "engine/checkpoint/rope.h"
#include "engine/text/tokenizer.h"
#include "spdlog/spdlog.h"

namespace kdtree {
namespace {

constexpr std::string_view kPrompts[] = {
    "def merge_sorted(left, right):\n"
    "    \"\"\"Return one sorted list with the items of both.\"\"\"\n",
    "class Stack:\n    def __init__(self):\n        self.items = []\n\n"
    "    def push(self",
    "<|im_user|>user<|im_middle|>Write a function that counts the words in a "
    "file.<|im_end|><|im_assistant|>assistant<|im_middle|>",
    "<|im_user|>user<|im_middle|>A train covers 180 km in 2.5 hours. How long "
    "does it take for 300 km?<|im_end|><|im_assistant|>assistant<|im_middle|>"};

// Without a tokenizer, the model makes up its own text from arbitrary tokens.
absl::StatusOr<std::vector<std::vector<int32_t>>> Prompts(
    const Tokenizer* tokenizer, int vocab_size) {
  std::vector<std::vector<int32_t>> prompts;
  for (const std::string_view text : kPrompts) {
    std::vector<int32_t>& ids = prompts.emplace_back();
    if (tokenizer != nullptr) {
      ASSIGN_OR_RETURN(ids, tokenizer->Encode(text, Markers::kParse));
    } else {
      for (const char byte : text) ids.push_back(byte % vocab_size);
    }
  }
  return prompts;
}

float ConfiguredAmplitude(const DraftConfig& config) {
  return MakeRope(config.rope, kHeadDim).amplitude;
}

// Transformers derives YaRN's amplitude from the mscales. vLLM ignores them.
std::vector<float> Amplitudes(const EngineOptions& options,
                              const DraftConfig& config) {
  if (options.draft_rope_amplitude) return {*options.draft_rope_amplitude};
  const float configured = ConfiguredAmplitude(config);
  const auto& yarn = config.rope.yarn;
  if (!yarn || yarn->attention_factor) return {configured};
  const auto other = static_cast<float>(1 + 0.1 * std::log(yarn->factor));
  if (other == configured) return {configured};
  return {configured, other};
}

std::vector<bool> CausalMasks(const EngineOptions& options,
                              const DraftConfig& config) {
  if (options.draft_sliding_mask)
    return {options.draft_sliding_mask == SlidingMask::kCausal};
  if (config.causal || config.sliding_layers.empty())
    return {config.causal.value_or(false)};
  return {false, true};
}

// As the flags that would pin it.
std::string Describe(DraftVariant variant, const DraftConfig& config) {
  std::string flags = absl::StrFormat(
      "--draft-rope-amplitude=%g",
      ConfiguredAmplitude(config) * std::sqrt(variant.score_gain));
  if (config.sliding_layers.empty()) return flags;
  return absl::StrCat(flags, " --draft-sliding-mask=",
                      variant.causal ? "causal" : "bidirectional");
}

}  // namespace

absl::StatusOr<std::vector<DraftVariant>> ListVariants(
    const EngineOptions& options, const DraftConfig* config) {
  if (options.draft_sliding_mask &&
      (config == nullptr || config->sliding_layers.empty())) {
    return absl::InvalidArgumentError(
        "--draft-sliding-mask needs a --draft-model with sliding layers");
  }
  if (const auto amplitude = options.draft_rope_amplitude) {
    if (config == nullptr) {
      return absl::InvalidArgumentError(
          "--draft-rope-amplitude needs --draft-model");
    }
    if (std::isnan(*amplitude) || *amplitude < 0.1F || *amplitude > 10) {
      return absl::InvalidArgumentError(absl::StrCat(
          "--draft-rope-amplitude must be from 0.1 to 10, not ", *amplitude));
    }
  }
  if (config == nullptr) return std::vector<DraftVariant>(1);

  std::vector<DraftVariant> variants;
  for (const float amplitude : Amplitudes(options, *config)) {
    const float gain = amplitude / ConfiguredAmplitude(*config);
    for (const bool causal : CausalMasks(options, *config)) {
      variants.push_back({.score_gain = gain * gain, .causal = causal});
    }
  }
  return variants;
}

absl::StatusOr<DraftVariant> ChooseVariant(
    const IdleRunner& idle, std::span<const DraftVariant> variants,
    const DraftConfig& config, const Tokenizer* tokenizer) {
  if (variants.size() == 1) return variants[0];
  ASSIGN_OR_RETURN(const auto prompts, Prompts(tokenizer, idle.vocab_size));
  ASSIGN_OR_RETURN(const std::vector<double> scores,
                   TryVariants(idle, variants, prompts));
  for (size_t i = 0; i < variants.size(); ++i) {
    spdlog::info("{:.2f} tokens per pass with {}", scores[i],
                 Describe(variants[i], config));
  }
  const DraftVariant best =
      variants[std::ranges::max_element(scores) - scores.begin()];
  spdlog::info("drafting with {}", Describe(best, config));
  return best;
}

}  // namespace kdtree
