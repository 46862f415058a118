#include "engine/step/group.h"

#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/step/bytes.h"
#include "engine/step/checksum.h"

namespace kdtree {
namespace {

// Any other command is the masks that a step awaits, or else a plan to launch.
constexpr std::string_view kCollect = "collect";
constexpr std::string_view kAwaitTrees = "trees";

// When a rank dies, the devices of the others fail too. They wait this long for
// the news, so that the error names the cause rather than its echo.
constexpr std::chrono::seconds kEchoPatience{1};

// A new member of StepPlan stops this compiling until it is named in both
// lists. It may be any Plain or PlainList.
template <typename Plan>
auto Members(Plan& plan) {
  auto& [grants, resets, streams, chunks, chunk_tokens, notes, saves, restores,
         variant, pruning, padding, scored, scored_tokens, masked] = plan;
  return std::tie(grants, resets, streams, chunks, chunk_tokens, notes, saves,
                  restores, variant, pruning, padding, scored, scored_tokens,
                  masked);
}

std::string EncodeMasks(const StepMasks& masks) {
  ByteWriter writer;
  writer.Write(masks.words);
  writer.Write(masks.bits);
  writer.Write(masks.by_row);
  return writer.Finish();
}

absl::StatusOr<StepMasks> DecodeMasks(std::string_view bytes) {
  StepMasks masks;
  ByteReader reader(bytes);
  reader.Read(masks.words);
  reader.Read(masks.bits);
  reader.Read(masks.by_row);
  RETURN_IF_ERROR(reader.Finish());
  return masks;
}

std::string StepChecksum(const Rank& rank, const StepResult& result) {
  Checksum checksum;
  for (const std::span<const Choice> run : result) {
    checksum.Add(run.size());
    for (const Choice& choice : run) checksum.Add(choice.chosen.token);
  }
  for (const Route& route : rank.last_routes()) {
    if (route.expert >= 0) checksum.Add(route);
  }
  return absl::StrCat(checksum.value());
}

absl::Status CheckAgreement(const Peers::Parts& checksums) {
  std::vector<int> others;
  for (int rank = 1; rank < std::ssize(checksums); ++rank) {
    if (checksums[rank] != checksums[0]) others.push_back(rank);
  }
  if (others.empty()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(
      "the step checksum of ", NameRanks(others),
      " differs from rank 0's: they chose other tokens or experts"));
}

absl::Status Obey(Rank& rank, Peers& peers,
                  const std::function<void(const StepResult&)>& observe) {
  const absl::StatusOr<std::string> received = peers.ReceiveCommand();
  RETURN_IF_ERROR(received.status());
  const std::string& command = *received;
  if (command == kCollect) {
    ASSIGN_OR_RETURN(const StepResult result, rank.Collect());
    if (observe) observe(result);
    peers.SendToLeader(Topic::kReport, StepChecksum(rank, result));
  } else if (command == kAwaitTrees) {
    RETURN_IF_ERROR(rank.AwaitTrees().status());
    peers.SendToLeader(Topic::kReport);
  } else if (rank.awaits_masks()) {
    ASSIGN_OR_RETURN(const StepMasks masks, DecodeMasks(command));
    rank.Constrain(masks);
  } else {
    ASSIGN_OR_RETURN(const StepPlan plan, DecodePlan(command));
    rank.Launch(plan);
    peers.SendToLeader(Topic::kProgress);
  }
  return absl::OkStatus();
}

}  // namespace

std::string EncodePlan(const StepPlan& plan) {
  ByteWriter writer;
  std::apply([&](const auto&... members) { (writer.Write(members), ...); },
             Members(plan));
  return writer.Finish();
}

absl::StatusOr<StepPlan> DecodePlan(std::string_view bytes) {
  StepPlan plan;
  ByteReader reader(bytes);
  std::apply([&](auto&... members) { (reader.Read(members), ...); },
             Members(plan));
  RETURN_IF_ERROR(reader.Finish());
  return plan;
}

absl::Status ServeSteps(Rank& rank, Peers& peers,
                        const std::function<void(const StepResult&)>& observe) {
  absl::Status status;
  while (status.ok()) status = Obey(rank, peers, observe);
  if (peers.ranks() > 1) RETURN_IF_ERROR(peers.health(kEchoPatience));
  return peers.Fail(status);
}

RankGroup::RankGroup(std::shared_ptr<Peers> peers,
                     std::unique_ptr<Backend> backend,
                     std::unique_ptr<Rank> rank,
                     std::chrono::milliseconds step_limit)
    : peers_(std::move(peers)),
      backend_(std::move(backend)),
      rank_(std::move(rank)),
      step_limit_(step_limit),
      thread_([this] {
        const auto keep = [this](const StepResult& got) { result_ = got; };
        ServeSteps(*rank_, *peers_, keep).IgnoreError();  // Peers keeps it.
      }) {}

RankGroup::~RankGroup() { peers_->End(absl::CancelledError()).IgnoreError(); }

void RankGroup::Launch(const StepPlan& plan) {
  peers_->SendCommand(EncodePlan(plan));
}

absl::StatusOr<std::span<const Tree>> RankGroup::AwaitTrees() {
  peers_->SendCommand(std::string(kAwaitTrees));
  RETURN_IF_ERROR(peers_->ReceiveFromAll(Topic::kReport, step_limit_).status());
  return rank_->trees();
}

// Each rank gets only its slice of the vocabulary.
void RankGroup::Constrain(const StepMasks& masks) {
  const int tokens = rank_->state().token_states.tokens;
  for (int to = peers_->ranks() - 1; to >= 0; --to) {
    peers_->SendCommand(
        to, EncodeMasks(masks.Slice(WordRange::Covering(to * tokens, tokens))));
  }
}

absl::StatusOr<StepResult> RankGroup::Collect() {
  peers_->SendCommand(std::string(kCollect));
  ASSIGN_OR_RETURN(const Peers::Parts checksums,
                   peers_->ReceiveFromAll(Topic::kReport, step_limit_));
  if (absl::Status agreed = CheckAgreement(checksums); !agreed.ok()) {
    return peers_->End(std::move(agreed));
  }
  return std::move(result_);
}

}  // namespace kdtree
