#include "tests/bench/shared_noise.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "engine/schedule/speculator.h"
#include "engine/step/rank.h"
#include "engine/text/tokenizer.h"

namespace kdtree {
namespace {

using Prompt = std::vector<int32_t>;

constexpr int kSlots = 200;
constexpr int kMaxPromptTokens = 64;

absl::StatusOr<std::vector<Prompt>> ReadPrompts(
    const std::filesystem::path& example) {
  ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Load(example / "target"));
  const std::filesystem::path path = example / "prompts.jsonl";
  const auto malformed = absl::InvalidArgumentError(absl::StrCat(
      path.string(), " must have lines, each with a \"prompt\" of 2 to ",
      kMaxPromptTokens, " tokens"));
  std::vector<Prompt> prompts;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    ASSIGN_OR_RETURN(nlohmann::json entry, ParseJsonObject(line, path));
    const auto* text = entry["prompt"].get_ptr<const std::string*>();
    if (text == nullptr) return malformed;
    ASSIGN_OR_RETURN(Prompt ids, tokenizer.Encode(*text, Markers::kParse));
    if (ids.size() < 2 || ids.size() > kMaxPromptTokens) return malformed;
    prompts.push_back(std::move(ids));
  }
  if (prompts.empty()) return malformed;
  return prompts;
}

// Answers prompts a batch at a time, and counts the passes.
class Answerer {
 public:
  // Without `shares_noise`, trees grow from the drafter's own probabilities.
  Answerer(Rank& rank, const StepLimits& limits, Stream stream,
           bool shares_noise)
      : rank_(rank),
        limits_(limits),
        stream_(stream),
        shares_noise_(shares_noise),
        speculator_(limits, {}) {}

  absl::StatusOr<double> TokensPerPass(std::span<const Prompt> prompts,
                                       int seeds, int length) {
    for (int seed = 0; seed < seeds; ++seed) {
      for (size_t first = 0; first < prompts.size(); first += kSlots) {
        const size_t count = std::min<size_t>(kSlots, prompts.size() - first);
        RETURN_IF_ERROR(Answer(prompts.subspan(first, count), length));
      }
    }
    return tokens_ / passes_;
  }

 private:
  absl::Status Answer(std::span<const Prompt> prompts, int length) {
    StepPlan start;
    std::vector<Stream> streams;
    for (int slot = 0; slot < std::ssize(prompts); ++slot) {
      const Prompt& prompt = prompts[slot];
      const int root = static_cast<int>(prompt.size()) - 1;
      for (int i = 0; i < limits_.pages_per_slot; ++i)
        start.grants.push_back({slot, i, slot * limits_.pages_per_slot + i});
      start.chunks.push_back({.slot = slot, .tokens = root});
      start.chunk_tokens.insert(start.chunk_tokens.end(), prompt.begin(),
                                prompt.end() - 1);
      start.resets.push_back({slot, {root, prompt.back()}});
      stream_.slot = slot;
      ++stream_.sampling.seed;
      streams.push_back(stream_);
    }
    RETURN_IF_ERROR(Step(start).status());

    std::vector<int> emitted(streams.size());
    while (!streams.empty()) {
      ASSIGN_OR_RETURN(const StepResult result, Step({.streams = streams}));
      for (size_t i = 0; i < streams.size(); ++i) {
        emitted[streams[i].slot] += static_cast<int>(result[i].size());
        tokens_ += static_cast<double>(result[i].size());
        ++passes_;
      }
      std::erase_if(streams, [&](const Stream& stream) {
        return emitted[stream.slot] >= length;
      });
    }
    return absl::OkStatus();
  }

  absl::StatusOr<StepResult> Step(StepPlan plan) {
    if (shares_noise_) speculator_.Shape(plan);
    rank_.Launch(plan);
    ASSIGN_OR_RETURN(StepResult result, rank_.Collect());
    if (shares_noise_) speculator_.Observe(result, rank_.drafts(), 0);
    return result;
  }

  Rank& rank_;
  StepLimits limits_;
  Stream stream_;  // The last that was started.
  bool shares_noise_;
  Speculator speculator_;
  double tokens_ = 0;
  double passes_ = 0;
};

}  // namespace

Results SharedNoiseGains(Backend& backend, const SharedNoiseOptions& options) {
  constexpr int kTree = 16;
  const std::filesystem::path& dir = options.example;
  const int longest =
      kMaxPromptTokens + std::ranges::max(options.tokens) + kBlockSize;
  ASSIGN_OR_RETURN(const auto model, LoadTargetConfig(dir / "target"));
  RankSpec spec = {.target = model,
                   .limits = {.slots = kSlots,
                              .tree_budget = kTree,
                              .tree_rows = kSlots * (kTree + 1),
                              .chunk_tokens = kSlots * kMaxPromptTokens,
                              .pages_per_slot = CeilDiv(longest, kPageTokens)}};
  ASSIGN_OR_RETURN(spec.draft, LoadDraftConfig(dir / "draft", spec.target));
  ASSIGN_OR_RETURN(const auto target, Checkpoint::Open(dir / "target"));
  ASSIGN_OR_RETURN(const auto draft, Checkpoint::Open(dir / "draft"));
  ASSIGN_OR_RETURN(const auto prompts, ReadPrompts(dir));
  ASSIGN_OR_RETURN(const auto rank,
                   Rank::Load(backend, spec, {&target, &draft},
                              kSlots * spec.limits.pages_per_slot));

  std::vector<Figures> results;
  for (const int length : options.tokens) {
    for (Stream stream : {Stream{.budget = kMaxTreeDepth, .width = 1},
                          Stream{.budget = kTree, .width = kTree}}) {
      const auto run = [&](float temperature, bool shares_noise) {
        stream.sampling.temperature = temperature;
        return Answerer(*rank, spec.limits, stream, shares_noise)
            .TokensPerPass(prompts, temperature == 0 ? 1 : options.seeds,
                           length);
      };
      ASSIGN_OR_RETURN(const double greedy, run(0, false));
      ASSIGN_OR_RETURN(const double apart, run(1, false));
      ASSIGN_OR_RETURN(const double shared, run(1, true));
      results.push_back({{"tokens", length},
                         {"nodes", stream.budget},
                         {"greedy", greedy},
                         {"not_shared", apart},
                         {"shared", shared},
                         {"won_back", (shared - apart) / (greedy - apart)}});
    }
  }
  return results;
}

}  // namespace kdtree
