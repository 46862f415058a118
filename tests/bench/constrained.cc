#include "tests/bench/constrained.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/check.h"
#include "engine/grammar/compiler.h"
#include "engine/grammar/guide.h"
#include "engine/schedule/tree_masks.h"
#include "tests/bench/k26.h"
#include "tests/bench/rank_step.h"

namespace kdtree {
namespace {

constexpr int kContext = 1024;
constexpr int kSteps = 30;

constexpr char kSchema[] = R"({"type": "array", "items": {"properties": {
    "path": {"type": "string"%1$s}, "line": {"type": "integer", "minimum": 1},
    "kind": {"enum": ["bug", "style", "question"]},
    "comment": {"type": "string"%1$s}, "blocking": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}}},
    "required": ["path", "comment"]}})";
constexpr char kLengths[] = R"(, "minLength": 1, "maxLength": 2000)";
constexpr char kItem[] = R"(
  {"path": "src/queue/worker.py", "line": 214, "kind": "bug",
   "comment": "The lock is released before \"done\" is set, so a second worker can take the same job.\nHold it until then.",
   "blocking": true, "tags": ["concurrency", "needs test"]},)";

// A long answer, and the form that it fits.
struct Script {
  std::shared_ptr<const Constraint> constraint;
  std::vector<int32_t> tokens;
  double compile_seconds = 0;
};

absl::StatusOr<Script> MakeScript(const Tokenizer& tokenizer,
                                  const char* string_keywords) {
  GrammarCompiler compiler(tokenizer, K26Target().vocab_size);
  Stopwatch stopwatch;
  ASSIGN_OR_RETURN(
      const GrammarPtr grammar,
      compiler.Compile({.text = absl::StrFormat(kSchema, string_keywords)}));
  Script script = {.constraint = std::make_shared<Constraint>(Constraint{
                       .tokens = compiler.tokens(), .answer = grammar}),
                   .compile_seconds = stopwatch.Lap()};
  std::string text = "[";
  for (int i = 0; i < 20; ++i) text += kItem;
  ASSIGN_OR_RETURN(script.tokens, tokenizer.Encode(text, Markers::kAsText));
  return script;
}

// Each stream is at another place in the script, and moves on by a token a
// step.
class ScriptedGuides {
 public:
  ScriptedGuides(const Script& script, int streams) : script_(script) {
    guides_.reserve(streams);
    for (int i = 0; i < streams; ++i) {
      pointers_.push_back(&guides_.emplace_back(script.constraint));
      places_.push_back(0);
      for (int skip = 0; skip < 7 * i % 100; ++skip) Advance(i);
    }
  }

  StepMasks Step(std::span<const Tree> built) {
    std::vector<Tree> trees(built.begin(), built.end());
    for (size_t i = 0; i < trees.size(); ++i) {
      for (int node = 1; node < trees[i].actual; ++node) {
        trees[i].parent[node] = node - 1;
        trees[i].token[node] = script_.tokens[places_[i] + node - 1];
      }
    }
    StepMasks masks = MaskTrees(pointers_, trees, K26Target().vocab_size);
    CHECK(std::ranges::count(masks.by_row, StepMasks::kFree) == 0);
    for (size_t i = 0; i < guides_.size(); ++i) Advance(i);
    return masks;
  }

 private:
  void Advance(size_t i) {
    CHECK(guides_[i].Push(script_.tokens[places_[i]++]));
  }

  const Script& script_;
  std::vector<Guide> guides_;
  std::vector<Guide*> pointers_;
  std::vector<int> places_;
};

// In the scheduler's order. The mean, since some masks cost more than others.
absl::StatusOr<double> MeanStep(Rank& rank, StepPlan plan,
                                ScriptedGuides* guides) {
  plan.masked = guides != nullptr;
  Stopwatch stopwatch;
  double seconds = 0;
  for (int step = 0; step <= kWarmUpSteps + kSteps; ++step) {
    rank.Launch(plan);
    plan.resets.clear();
    if (step > 0) RETURN_IF_ERROR(rank.Collect().status());
    if (const double lap = stopwatch.Lap(); step > kWarmUpSteps) seconds += lap;
    if (guides == nullptr) continue;
    ASSIGN_OR_RETURN(const std::span<const Tree> trees, rank.AwaitTrees());
    rank.Constrain(guides->Step(trees));
  }
  RETURN_IF_ERROR(rank.Collect().status());
  return seconds / kSteps;
}

}  // namespace

Results MaskTimes(Backend& /*backend*/, const ConstrainedOptions& options) {
  ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Load(options.tokenizer));
  std::vector<Figures> results;
  for (const char* string_keywords : {"", kLengths}) {
    ASSIGN_OR_RETURN(const Script script,
                     MakeScript(tokenizer, string_keywords));
    ScriptedGuides guide(script, 1);
    std::vector<double> seconds;
    Stopwatch stopwatch;
    while (seconds.size() < script.tokens.size()) {
      guide.Step({});
      seconds.push_back(stopwatch.Lap());
    }
    const double sum = std::accumulate(seconds.begin(), seconds.end(), 0.0);
    results.push_back({{"vocabulary", tokenizer.size()},
                       {"compile_ms", 1e3 * script.compile_seconds},
                       {"median_row_us", 1e6 * Median(seconds)},
                       {"mean_row_us", 1e6 * sum / std::ssize(seconds)}});
  }
  return results;
}

Results ConstrainedStep(Backend& backend, const ConstrainedOptions& options) {
  ASSIGN_OR_RETURN(const auto tokenizer, Tokenizer::Load(options.tokenizer));
  ASSIGN_OR_RETURN(const Script script, MakeScript(tokenizer, ""));
  const int slots = std::ranges::max(options.streams);
  const int growth = (kWarmUpSteps + kSteps + 1) * kBlockSize;
  const RankSpec spec =
      MakeSpec(options.layers,
               {.slots = slots,
                .tree_budget = options.budget,
                .tree_rows = slots * (options.budget + 1),
                .chunk_tokens = 1,
                .pages_per_slot = CeilDiv(kContext + growth, kPageTokens)});
  ASSIGN_OR_RETURN(const auto rank, LoadRank(backend, spec));

  std::vector<Figures> results;
  std::mt19937 random(1);
  for (const int streams : options.streams) {
    const StepPlan plan = RandomStep(streams, kContext, options.budget, random);
    ScriptedGuides guides(script, streams);
    ASSIGN_OR_RETURN(const double free, MeanStep(*rank, plan, nullptr));
    ASSIGN_OR_RETURN(const double held, MeanStep(*rank, plan, &guides));
    results.push_back({{"vocabulary", tokenizer.size()},
                       {"streams", streams},
                       {"free_ms", 1e3 * free},
                       {"constrained_ms", 1e3 * held},
                       {"slower_percent", 100 * (held / free - 1)}});
  }
  return results;
}

}  // namespace kdtree
