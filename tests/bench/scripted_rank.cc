#include "tests/bench/scripted_rank.h"

#include <cstdint>
#include <limits>
#include <utility>

#include "absl/memory/memory.h"
#include "base/status.h"
#include "kernels/noise.h"

namespace kdtree {
namespace {

constexpr float kTemperature = 1e9;

// Gumbel() falls as these bits rise, and its logarithms would keep a step
// waiting.
int LuckiestToken(uint64_t seed, int position, int tokens) {
  const uint64_t first = static_cast<uint64_t>(position) << 32;
  std::pair<uint32_t, int> best = {std::numeric_limits<uint32_t>::max(), 0};
  for (int token = 0; token < tokens; ++token)
    best = std::min(best, {RandomBits(seed, first | token), token});
  return best.second;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ScriptedRank>> ScriptedRank::Make(
    Backend& backend, Rank& rank, StepRunner& runner, int slots) {
  ASSIGN_OR_RETURN(
      Buffer pinned,
      backend.AllocatePinned(sizeof(Candidates) * kStepsInFlight * slots));
  return absl::WrapUnique(
      new ScriptedRank(backend, rank, runner, slots, std::move(pinned)));
}

ScriptedRank::ScriptedRank(Backend& backend, Rank& rank, StepRunner& runner,
                           int slots, Buffer pinned)
    : runner_(runner),
      tokens_(rank.state().token_states.tokens),
      pinned_(std::move(pinned)),
      slots_(slots) {
  rank.set_draft_hook([this, &backend](const Rank::Draft& draft) {
    backend.Copy(draft.candidates, Script(uploaded_++),
                 draft.streams.capacity * sizeof(Candidates));
  });
}

void ScriptedRank::Launch(const StepPlan& plan) {
  const auto random_token = [this] {
    return static_cast<int32_t>(random_() % tokens_);
  };
  for (const auto& [slot, cursor] : plan.resets) Move(slot, cursor.position);
  StepPlan scripted = plan;
  std::ranges::generate(scripted.chunk_tokens, random_token);
  scripted.resets.clear();
  Candidates* script = plan.Budgets() > 0 ? Script(written_++) : nullptr;
  for (Stream& stream : scripted.streams) {
    const Slot& slot = slots_[stream.slot];
    scripted.resets.push_back({stream.slot, {slot.position, random_token()}});
    stream.sampling = {.temperature = kTemperature,
                       .seed = static_cast<uint64_t>(stream.slot)};
    // The noise would give the answer away.
    for (Calibration& depth : stream.calibration)
      depth.noise_gain = depth.joint_gain = 0;
    if (script != nullptr) *script++ = drafter_->Draft(slot.future);
  }
  runner_.Launch(scripted);
}

void ScriptedRank::Move(int slot, int position) {
  if (std::exchange(slots_[slot].position, position) == position) return;
  for (int d = 0; d < kMaxTreeDepth; ++d)
    slots_[slot].future[d] = LuckiestToken(slot, position + d + 1, tokens_);
}

Candidates* ScriptedRank::Script(size_t draft) const {
  return reinterpret_cast<Candidates*>(pinned_.get()) +
         draft % kStepsInFlight * slots_.size();
}

}  // namespace kdtree
