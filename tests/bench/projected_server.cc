// kdtree-server as the first of eight ranks, with the others absent and the
// strong scripted drafter. Every step runs in full, but the answers are given:
// one for requests that start in a constrained step, and one for the rest.
//
//   kdtree-projected-server LINK FREE_ANSWER CONSTRAINED_ANSWER SERVER_FLAGS...
//
// For each step it prints "step SECONDS PROMPT_TOKENS", and "SLOT:LENGTH" of
// each answer. The seconds are the device's.

#include <deque>
#include <iostream>
#include <variant>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/start/placement.h"
#include "engine/start/start.h"
#include "engine/text/tokenizer.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "server/flags.h"
#include "server/lifecycle.h"
#include "tests/bench/k26.h"
#include "tests/bench/links.h"
#include "tests/bench/scripted_rank.h"

namespace kdtree {
namespace {

struct Answers {
  std::vector<int32_t> free;
  std::vector<int32_t> constrained;
  int vocab_size = 0;
};

// Puts the answers' tokens in place of the rank's, wherever the scheduler sees
// them: in results, in drafts and in trees. An answer starts over at its end.
class Reciter final : public StepRunner {
 public:
  Reciter(std::unique_ptr<StepRunner> group, std::unique_ptr<ScriptedRank> rank,
          Answers answers, int slots)
      : group_(std::move(group)),
        rank_(std::move(rank)),
        answers_(std::move(answers)),
        slots_(slots),
        choices_(size_t{kBlockSize} * slots) {}

  void Launch(const StepPlan& plan) override {
    for (const CursorReset& reset : plan.resets) {
      slots_[reset.slot] = {plan.masked ? &answers_.constrained
                                        : &answers_.free};
    }
    rank_->Launch(plan);
    steps_.push_back({plan.streams, plan.chunk_tokens.size()});
  }

  absl::StatusOr<StepResult> Collect() override {
    ASSIGN_OR_RETURN(StepResult result, rank_->Collect());
    const Step step = std::move(steps_.front());
    steps_.pop_front();
    drafts_.assign(rank_->drafts().begin(), rank_->drafts().end());
    std::string line =
        absl::StrCat("step ", step_seconds(), " ", step.prompt_tokens);
    for (size_t i = 0; i < result.size(); ++i) {
      const int slot = step.streams[i].slot;
      if (result[i][0].chosen.token != rank_->future(slot)[0])
        return absl::InternalError("the device did not follow the script");
      if (step.streams[i].budget > 0) Translate(slot, drafts_[i]);
      const std::span run(&choices_[i * kBlockSize], result[i].size());
      for (Choice& choice : run) {
        choice.chosen.token = slots_[slot].Ahead(0);
        ++slots_[slot].length;
      }
      result[i] = run;
      absl::StrAppend(&line, " ", slot, ":", slots_[slot].length);
    }
    std::cout << line + '\n' << std::flush;
    return result;
  }

  absl::StatusOr<std::span<const Tree>> AwaitTrees() override {
    ASSIGN_OR_RETURN(const std::span<const Tree> trees, group_->AwaitTrees());
    trees_.assign(trees.begin(), trees.end());
    for (size_t i = 0; i < trees_.size(); ++i) {
      Tree& tree = trees_[i];
      for (int row = 1; row < tree.actual; ++row) {
        tree.token[row] = Translate(steps_.back().streams[i].slot,
                                    tree.depth[row] - 1, tree.token[row]);
      }
    }
    return trees_;
  }

  // The masks travel, but bar none of the rank's own tokens.
  void Constrain(const StepMasks& masks) override {
    StepMasks open = masks;
    std::ranges::fill(open.bits, ~0U);
    group_->Constrain(open);
  }

  double step_seconds() const override { return rank_->step_seconds(); }
  std::span<const DraftRecord> drafts() const override { return drafts_; }

 private:
  struct Slot {
    int32_t Ahead(int d) const {
      return (*answer)[(length + d) % answer->size()];
    }

    const std::vector<int32_t>* answer = nullptr;
    int length = 0;
  };

  struct Step {
    std::vector<Stream> streams;
    size_t prompt_tokens = 0;
  };

  // The right token becomes the answer's, and a wrong one stays wrong.
  int32_t Translate(int slot, int d, int32_t token) const {
    const int64_t error = int64_t{token} - rank_->future(slot)[d];
    return static_cast<int32_t>(
        (slots_[slot].Ahead(d) + error + answers_.vocab_size) %
        answers_.vocab_size);
  }

  void Translate(int slot, DraftRecord& draft) const {
    for (int d = 0; d < kMaxTreeDepth; ++d) {
      for (ScoredToken& listed : draft.pool[d])
        listed.token = Translate(slot, d, listed.token);
    }
  }

  const std::unique_ptr<StepRunner> group_;
  const std::unique_ptr<ScriptedRank> rank_;
  const Answers answers_;
  std::vector<Slot> slots_;
  std::deque<Step> steps_;  // In flight.
  std::vector<Choice> choices_;
  std::vector<DraftRecord> drafts_;
  std::vector<Tree> trees_;
};

absl::StatusOr<std::unique_ptr<Engine>> StartProjected(
    const Link& link, std::string_view free, std::string_view constrained,
    const EngineOptions& options) {
  ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Load(options.model));
  Answers answers = {.vocab_size = tokenizer.size()};
  ASSIGN_OR_RETURN(answers.free, tokenizer.Encode(free, Markers::kParse));
  ASSIGN_OR_RETURN(answers.constrained,
                   tokenizer.Encode(constrained, Markers::kParse));
  ASSIGN_OR_RETURN(auto owned, UsesGpu(options)
                                   ? MakeCudaBackend({.simulated_link = link})
                                   : MakeCpuBackend());
  Backend& backend = *owned;
  const auto recite = [&](Rank& rank, std::unique_ptr<StepRunner> group)
      -> absl::StatusOr<std::unique_ptr<StepRunner>> {
    const int slots = options.max_num_seqs;
    ASSIGN_OR_RETURN(auto scripted,
                     ScriptedRank::Make(backend, rank, *group, slots));
    scripted->set_drafter(
        {ScriptedDrafter::Quality::kStrong, rank.state().token_states.tokens});
    return std::make_unique<Reciter>(std::move(group), std::move(scripted),
                                     std::move(answers), slots);
  };
  return StartEngineOn(std::move(owned), options, kRankOfEight,
                       /*draft_hook=*/nullptr, /*peers=*/nullptr, recite);
}

}  // namespace
}  // namespace kdtree

int main(int argc, char** argv) {
  if (argc < 4 || !kdtree::kLinks.contains(argv[1]) || *argv[2] == '\0' ||
      *argv[3] == '\0') {
    std::cerr << "Usage: " << argv[0]
              << " none|nvlink|pcie FREE_ANSWER CONSTRAINED_ANSWER FLAG...\n";
    return kdtree::kExitBadSetup;
  }
  const auto start = std::bind_front(
      kdtree::StartProjected, kdtree::kLinks.at(argv[1]), argv[2], argv[3]);
  argv[3] = argv[0];
  const auto flags = kdtree::ParseFlags(argc - 3, argv + 3);
  const auto* options = std::get_if<kdtree::ServerOptions>(&flags);
  if (options == nullptr) return *std::get_if<int>(&flags);
  return kdtree::RunServer(*options, start);
}
