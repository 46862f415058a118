// How a Rank runs its steps. It is made in rank_load.cc.

#include "engine/step/rank.h"

#include <utility>
#include <vector>

#include "base/check.h"
#include "base/status.h"
#include "engine/step/halves.h"
#include "engine/step/packed.h"
#include "engine/step/prompt_scores.h"

namespace kdtree {
namespace {

template <typename T>
std::span<const T> View(const Buffer& buffer, size_t count) {
  return {reinterpret_cast<const T*>(buffer.get()), count};
}

// Returns the plan's tree rows.
int CheckPlan(const StepPlan& plan, const StepLimits& limits) {
  const int tree_rows = plan.TreeRows();
  for (const Stream& stream : plan.streams) {
    CHECK(stream.budget <= limits.tree_budget);
    CHECK(!stream.calibrated || stream.width <= kPoolSize);
  }
  CHECK(tree_rows <= limits.tree_rows);
  CHECK(std::ssize(plan.streams) <= limits.slots);
  CHECK(std::ssize(plan.resets) <= limits.slots);
  CHECK(std::ssize(plan.chunks) <= limits.slots);
  CHECK(std::ssize(plan.chunk_tokens) <= limits.chunk_tokens);
  CHECK(std::ssize(plan.grants) <=
        int64_t{limits.slots} * limits.pages_per_slot);
  return tree_rows;
}

}  // namespace

void Rank::Upload(const StepPlan& plan, Flight& flight) {
  const PackedPlan packed = PackedPlan::At(flight.plan.get(), plan);
  packed.Write(plan);
  backend_.Copy(layout_.workspace.plan, flight.plan.get(), packed.bytes);
}

// The graph that verifies them builds them again, which takes microseconds and
// spares a second set of graphs.
void Rank::DownloadTrees(int streams) {
  stages_.BuildTrees(stages_.StreamsUpTo(streams), /*drafted=*/true);
  trees_ = View<Tree>(pinned_trees_, streams);
  backend_.Copy(pinned_trees_.get(), layout_.workspace.trees,
                trees_.size_bytes());
  trees_copied_ = backend_.PlaceMark();
}

void Rank::DownloadRoutes(int tree_rows, Flight& flight) {
  const Route* routes = layout_.workspace.activations.routes.back();
  const bool wanted = spec_.shard.ranks > 1 && routes != nullptr;
  flight.route_count = wanted ? tree_rows * layout_.op_limits.top_k : 0;
  if (flight.route_count == 0) return;
  backend_.Copy(flight.routes.get(), routes,
                flight.route_count * sizeof(Route));
}

// Notes can be as many as the vocabulary, so they do not travel with the plan.
// The copy may wait for the step before, but only once for each request.
void Rank::UploadNotes(std::span<const TokenNote> notes) {
  const TokenStates& device = layout_.state.token_states;
  for (auto note = notes.begin(); note != notes.end();) {
    const int slot = note->slot;
    std::vector<TokenState> states(device.tokens);
    for (; note != notes.end() && note->slot == slot; ++note) {
      if (!device.Holds(note->token)) continue;
      states[note->token - device.first_token] = note->state;
    }
    backend_.Copy(&device.At(slot, device.first_token), states.data(),
                  states.size() * sizeof(TokenState));
  }
}

void Rank::Launch(const StepPlan& plan) {
  CHECK(launched_ - collected_ < kStepsInFlight && !awaits_masks_);
  const int tree_rows = CheckPlan(plan, spec_.limits);
  if (plan.chunks.empty()) return Enqueue(plan, /*leading_chunks=*/0);
  StepPlan arranged = plan;
  const int rows =
      tree_rows + static_cast<int>(plan.chunk_tokens.size()) -
      RowsLostToGather(plan, layout_.state.target_kv, spec_.target.hidden_size);
  const int leading_chunks =
      ArrangeChunks(arranged, rows > 0 && backend_.PaysToLag(rows));
  Enqueue(arranged, leading_chunks);
}

void Rank::Enqueue(const StepPlan& plan, int leading_chunks) {
  int tree_rows = plan.TreeRows();
  const bool drafted = plan.Budgets() > 0;
  const auto streams = static_cast<int>(plan.streams.size());
  Flight& flight = flights_[launched_++ % kStepsInFlight];

  flight.started = backend_.PlaceMark();
  Upload(plan, flight);
  UploadNotes(plan.notes);
  stages_.Apply(plan);
  // After the uploads, which would wait for the same copy engines.
  const bool moves_pages = !plan.saves.empty() || !plan.restores.empty();
  CHECK(host_tier_ || !moves_pages);
  if (moves_pages) host_tier_->Start(plan);
  if (drafted) {
    draft_graphs_.Replay(streams);
    if (draft_hook_) {
      draft_hook_({.streams = stages_.StreamsUpTo(streams),
                   .cursors = layout_.state.cursors,
                   .candidates = layout_.workspace.candidates});
    }
  }
  trees_ = {};
  if (plan.masked && drafted) DownloadTrees(streams);
  flight.score_count = plan.scored_tokens.size();
  if (!plan.chunks.empty()) {
    stages_.Verify(tree_rows, drafted, plan, leading_chunks, [&] {
      ScorePrompts(backend_, layout_, tree_rows, plan,
                   reinterpret_cast<Choice*>(flight.scores.get()));
    });
  } else if (streams > 0) {
    tree_rows = (drafted ? verify_graphs_ : plain_graphs_).Replay(tree_rows);
  }
  if (moves_pages) host_tier_->Finish(plan);
  flight.capacity = stages_.StreamsUpTo(tree_rows).capacity;
  flight.drafted = drafted;
  flight.streams = streams;
  flight.batch = stages_.BatchOf(tree_rows, drafted, plan);
  awaits_masks_ = plan.masked;
  if (!awaits_masks_) Finish(flight, {});
}

absl::StatusOr<std::span<const Tree>> Rank::AwaitTrees() {
  if (!trees_.empty()) RETURN_IF_ERROR(backend_.Wait(trees_copied_));
  return trees_;
}

void Rank::Constrain(const StepMasks& masks) {
  CHECK(std::exchange(awaits_masks_, false));
  Flight& flight = flights_[(launched_ - 1) % kStepsInFlight];
  CHECK(std::ssize(masks.by_row) <= flight.batch.tree_rows);
  auto* pinned = reinterpret_cast<uint32_t*>(flight.masks.get());
  backend_.Copy(layout_.workspace.masks, pinned,
                masks.Spread(layout_.mask_words, pinned));
  Finish(flight, layout_.mask_words.At(layout_.workspace.masks));
}

void Rank::Finish(Flight& flight, TokenMasks masks) {
  if (flight.streams > 0) {
    stages_.Choose(flight.batch, flight.drafted, masks);
    backend_.Copy(flight.result.get(), layout_.workspace.result,
                  PackedResult::At(flight.result.get(), flight.capacity)
                      .UsedBytes(flight.streams, flight.drafted));
  }
  DownloadRoutes(flight.batch.tree_rows, flight);
  flight.done = backend_.PlaceMark();
}

absl::StatusOr<StepResult> Rank::Collect() {
  CHECK(collected_ + (awaits_masks_ ? 1 : 0) < launched_);
  const Flight& flight = flights_[collected_++ % kStepsInFlight];
  RETURN_IF_ERROR(backend_.Wait(flight.done));
  const PackedResult packed =
      PackedResult::At(flight.result.get(), flight.capacity);
  last_ = {
      .seconds = backend_.Seconds(flight.started, flight.done),
      .drafts = std::span(packed.drafts, flight.drafted ? flight.streams : 0),
      .scores = View<Choice>(flight.scores, flight.score_count),
      .routes = View<Route>(flight.routes, flight.route_count)};
  StepResult result(flight.streams);
  for (int i = 0; i < flight.streams; ++i) {
    result[i] = {packed.emitted + i * kBlockSize,
                 static_cast<size_t>(packed.acceptances[i].commit_len)};
  }
  return result;
}

}  // namespace kdtree
