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

struct Count {
  double tokens = 0;
  double passes = 0;

  void Add(const StepResult& result) {
    for (const auto run : result) tokens += static_cast<double>(run.size());
    passes += static_cast<double>(result.size());
  }
};

struct TokensPerPass {
  double answers = 0;
  double greedy_from_their_roots = 0;  // Only with shared noise.
};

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

  absl::StatusOr<TokensPerPass> Run(std::span<const Prompt> prompts, int seeds,
                                    int length) {
    for (int seed = 0; seed < seeds; ++seed) {
      for (size_t first = 0; first < prompts.size(); first += kSlots) {
        const size_t count = std::min<size_t>(kSlots, prompts.size() - first);
        RETURN_IF_ERROR(Answer(prompts.subspan(first, count), length));
      }
    }
    return TokensPerPass{answers_.tokens / answers_.passes,
                         greedy_.tokens / std::max(greedy_.passes, 1.0)};
  }

 private:
  absl::Status Answer(std::span<const Prompt> prompts, int length) {
    StepPlan start;
    StepPlan next;
    for (int slot = 0; slot < std::ssize(prompts); ++slot) {
      const Prompt& prompt = prompts[slot];
      const int root = static_cast<int>(prompt.size()) - 1;
      for (int i = 0; i < limits_.pages_per_slot; ++i)
        start.grants.push_back({slot, i, slot * limits_.pages_per_slot + i});
      start.chunks.push_back({.slot = slot, .tokens = root});
      start.chunk_tokens.insert(start.chunk_tokens.end(), prompt.begin(),
                                prompt.end() - 1);
      stream_.slot = slot;
      ++stream_.sampling.seed;
      next.streams.push_back(stream_);
      next.resets.push_back({slot, {root, prompt.back()}});
    }
    rank_.Launch(start);
    RETURN_IF_ERROR(rank_.Collect().status());

    while (!next.streams.empty()) {
      const StepPlan plan = std::exchange(next, {});
      ASSIGN_OR_RETURN(const StepResult result, Step(plan));
      for (size_t i = 0; i < result.size(); ++i) {
        const auto [slot, root] = plan.resets[i];
        const int position = root.position + static_cast<int>(result[i].size());
        if (position + 1 - std::ssize(prompts[slot]) >= length) continue;
        next.streams.push_back(plan.streams[i]);
        next.resets.push_back(
            {slot, {position, result[i].back().chosen.token}});
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<StepResult> Step(StepPlan plan) {
    if (shares_noise_) {
      RETURN_IF_ERROR(TryGreedily(plan));
      speculator_.Shape(plan);
    }
    rank_.Launch(plan);
    ASSIGN_OR_RETURN(StepResult result, rank_.Collect());
    if (shares_noise_) speculator_.Observe(result, rank_.drafts(), 0);
    answers_.Add(result);
    return result;
  }

  // The next step resets the cursors, and so undoes this one.
  absl::Status TryGreedily(StepPlan plan) {
    for (Stream& stream : plan.streams) stream.sampling.temperature = 0;
    rank_.Launch(plan);
    ASSIGN_OR_RETURN(const StepResult result, rank_.Collect());
    greedy_.Add(result);
    return absl::OkStatus();
  }

  Rank& rank_;
  StepLimits limits_;
  Stream stream_;  // The last that was started.
  bool shares_noise_;
  Speculator speculator_;
  Count answers_;
  Count greedy_;
};

}  // namespace

Results SharedNoiseGains(Backend& backend, const SharedNoiseOptions& options) {
  constexpr int kTree = 16;
  const std::filesystem::path& dir = options.example;
  const int longest =
      kMaxPromptTokens + std::ranges::max(options.tokens) + kBlockSize;
  RankSpec spec = {.limits = {.slots = kSlots,
                              .tree_budget = kTree,
                              .tree_rows = kSlots * (kTree + 1),
                              .chunk_tokens = kSlots * kMaxPromptTokens,
                              .pages_per_slot = CeilDiv(longest, kPageTokens)}};
  ASSIGN_OR_RETURN(spec.target, LoadTargetConfig(dir / "target"));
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
            .Run(prompts, temperature == 0 ? 1 : options.seeds, length);
      };
      ASSIGN_OR_RETURN(const TokensPerPass greedy, run(0, false));
      ASSIGN_OR_RETURN(const TokensPerPass apart, run(1, false));
      ASSIGN_OR_RETURN(const TokensPerPass shared, run(1, true));
      const auto won_back = [&](double most) {
        return (shared.answers - apart.answers) / (most - apart.answers);
      };
      results.push_back(
          {{"tokens", length},
           {"nodes", stream.budget},
           {"not_shared", apart.answers},
           {"shared", shared.answers},
           {"greedy", greedy.answers},
           {"won_back", won_back(greedy.answers)},
           {"greedy_same_text", shared.greedy_from_their_roots},
           {"won_back_same_text", won_back(shared.greedy_from_their_roots)}});
    }
  }
  return results;
}

}  // namespace kdtree
