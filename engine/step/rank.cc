#include "engine/step/rank.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "base/status.h"
#include "engine/model/loader.h"
#include "engine/model/skipped.h"
#include "engine/step/halves.h"
#include "engine/step/packed.h"
#include "engine/step/prompt_scores.h"
#include "spdlog/spdlog.h"

namespace kdtree {
namespace {

absl::Status CheckSpec(const RankSpec& spec) {
  const auto& [target, draft, shard, limits, kv_format, deals_kv] = spec;
  if (shard.ranks < 1 || shard.ranks > kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there must be 1 to ", kMaxRanks, " ranks, not ", shard.ranks));
  }
  CHECK(shard.rank >= 0 && shard.rank < shard.ranks);
  CHECK(limits.slots > 0 && limits.tree_rows >= limits.slots);
  CHECK(limits.tree_budget <= kMaxTreeBudget);
  CHECK(draft.has_value() == (limits.tree_budget > 0));
  RETURN_IF_ERROR(CheckKimiSplit(target, shard));
  if (!draft) return absl::OkStatus();
  const int listed = std::max(limits.tree_budget, kPoolSize);
  if (target.vocab_size < listed) {
    return absl::InvalidArgumentError(
        absl::StrCat("vocab_size is ", target.vocab_size, ", less than the ",
                     listed, " tokens that the drafter lists"));
  }
  return CheckDflashSplit(*draft, target.hidden_size, shard);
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

absl::StatusOr<RankMemory> Rank::Measure(const Backend& backend,
                                         const RankSpec& spec) {
  RETURN_IF_ERROR(CheckSpec(spec));
  const Layout layout = Layout::At(nullptr, backend, spec, /*pages=*/0);
  const size_t weights = layout.kimi_manifest.bytes();
  const size_t drafter = layout.dflash_manifest.bytes();
  const size_t staging = std::max(
      {StagingBytes(layout.kimi_manifest), StagingBytes(layout.dflash_manifest),
       HostTier::StagingBytes(backend, layout.state, spec.shard)});
  const auto page_bytes = [&](const KvPool& pool) {
    return backend.real_size() * pool.layers * pool.width *
           pool.share.page_cells();
  };
  return RankMemory{
      .weights = weights,
      .drafter = drafter,
      .workspace = layout.bytes - weights - drafter + staging +
                   backend.ScratchBytes(layout.op_limits),
      .page = page_bytes(layout.state.target_kv) +
              page_bytes(layout.state.draft_kv),
      .host_page = HostTier::PageBytes(backend, layout.state, spec.shard)};
}

absl::StatusOr<std::unique_ptr<Rank>> Rank::Load(Backend& backend,
                                                 const RankSpec& spec,
                                                 const WeightSource& source,
                                                 int pages,
                                                 const Barrier& barrier) {
  RETURN_IF_ERROR(CheckSpec(spec));
  const int most_pages =
      (std::numeric_limits<int32_t>::max() - spec.limits.tree_rows) /
      kPageTokens;
  if (pages > most_pages) {
    return absl::InvalidArgumentError(
        absl::StrCat("the KV cache can hold at most ", most_pages * kPageTokens,
                     " tokens, not ", int64_t{pages} * kPageTokens));
  }
  ASSIGN_OR_RETURN(
      Buffer memory,
      backend.Allocate(Layout::At(nullptr, backend, spec, pages).bytes));
  auto rank =
      absl::WrapUnique(new Rank(backend, spec, std::move(memory), pages));
  RETURN_IF_ERROR(backend.Reserve(rank->layout_.op_limits));
  for (Flight& flight : rank->flights_) {
    ASSIGN_OR_RETURN(flight.plan,
                     backend.AllocatePinned(PackedPlan::MaxBytes(spec.limits)));
    ASSIGN_OR_RETURN(
        flight.result,
        backend.AllocatePinned(PackedResult::MaxBytes(spec.limits.slots)));
    ASSIGN_OR_RETURN(flight.routes, backend.AllocatePinned(
                                        sizeof(Route) * spec.limits.tree_rows *
                                        spec.target.num_experts_per_tok));
    ASSIGN_OR_RETURN(
        flight.masks,
        backend.AllocatePinned(sizeof(uint32_t) * spec.limits.tree_rows *
                               rank->layout_.mask_words.count));
    ASSIGN_OR_RETURN(
        flight.scores,
        backend.AllocatePinned(sizeof(Choice) * spec.limits.chunk_tokens));
  }
  ASSIGN_OR_RETURN(rank->pinned_trees_,
                   backend.AllocatePinned(sizeof(Tree) * spec.limits.slots));
  RETURN_IF_ERROR(rank->LoadModels(source));
  // A collective waits for seconds, and loads may end minutes apart.
  RETURN_IF_ERROR(barrier ? barrier() : backend.AwaitPeers());
  RETURN_IF_ERROR(rank->WarmUp());
  // No rank may launch a graph while another is still making its own.
  if (barrier) RETURN_IF_ERROR(barrier());
  return rank;
}

Rank::Rank(Backend& backend, RankSpec spec, Buffer memory, int pages)
    : backend_(backend),
      spec_(std::move(spec)),
      memory_(std::move(memory)),
      layout_(Layout::At(memory_.get(), backend, spec_, pages)),
      stages_(backend, spec_, layout_) {}

// Uncollected steps may still be using the memory.
Rank::~Rank() { backend_.Finish().IgnoreError(); }

absl::Status Rank::AddHostTier(int pages) {
  ASSIGN_OR_RETURN(host_tier_, HostTier::Allocate(backend_, layout_.state,
                                                  spec_.shard, pages));
  return absl::OkStatus();
}

absl::Status Rank::LoadModels(const WeightSource& source) {
  std::optional<TensorSource> target;
  std::optional<TensorSource> draft;
  if (source.target) {
    target = {source.target, spec_.target.tensor_prefix, source.keep_pace};
    RETURN_IF_ERROR(target->Check(layout_.kimi_manifest));
    if (spec_.shard.rank == 0) {
      ASSIGN_OR_RETURN(const std::string skipped,
                       DescribeSkipped(*target, layout_.kimi_manifest));
      if (!skipped.empty()) spdlog::info("skipping {}", skipped);
    }
  }
  if (source.draft) {
    draft = {source.draft, DflashTensorPrefix(*source.draft)};
    RETURN_IF_ERROR(draft->Check(layout_.dflash_manifest));
  }
  const std::string where =
      spec_.shard.ranks > 1 ? absl::StrCat(" on rank ", spec_.shard.rank) : "";
  RETURN_IF_ERROR(LoadWeights(backend_, layout_.kimi_manifest, target,
                              "the model" + where));
  if (!spec_.draft) return absl::OkStatus();
  return LoadWeights(backend_, layout_.dflash_manifest, draft,
                     "the drafter" + where);
}

absl::Status Rank::WarmUp() {
  // Libraries set themselves up on first use, which a graph cannot hold. A back
  // end without graphs has no such need, and is slow at the largest batch.
  Upload({}, flights_[0]);
  if (backend_.has_graphs()) stages_.Rehearse();
  if (spec_.draft) stages_.Draft(1);
  const bool drafted = spec_.draft.has_value();
  stages_.Verify(1, drafted);
  stages_.Choose(stages_.BatchOf(1, drafted), drafted);
  RETURN_IF_ERROR(backend_.Finish());

  const auto draft = [this](int streams) { stages_.Draft(streams); };
  const auto verify = [this](int rows) {
    stages_.Verify(rows, /*drafted=*/true);
  };
  const auto plain = [this](int rows) {
    stages_.Verify(rows, /*drafted=*/false);
  };
  if (spec_.draft) {
    ASSIGN_OR_RETURN(draft_graphs_,
                     Graphs::Record(backend_, spec_.limits.slots, draft));
    ASSIGN_OR_RETURN(verify_graphs_,
                     Graphs::Record(backend_, spec_.limits.tree_rows, verify));
  }
  ASSIGN_OR_RETURN(plain_graphs_,
                   Graphs::Record(backend_, spec_.limits.slots, plain));
  spdlog::info(
      "warmed up {} shapes of step",
      draft_graphs_.count() + verify_graphs_.count() + plain_graphs_.count());
  return backend_.Finish();
}

void Rank::Upload(const StepPlan& plan, Flight& flight) {
  const PackedPlan packed = PackedPlan::At(flight.plan.get(), plan);
  packed.Write(plan);
  backend_.Copy(layout_.workspace.plan, flight.plan.get(), packed.bytes);
}

// The graph that verifies them builds them again, which takes microseconds and
// spares a second set of graphs.
void Rank::DownloadTrees(int streams) {
  stages_.BuildTrees(stages_.StreamsUpTo(streams), /*drafted=*/true);
  trees_ =
      std::span(reinterpret_cast<const Tree*>(pinned_trees_.get()), streams);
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

std::span<const Route> Rank::last_routes() const {
  const Flight& flight = flights_[(collected_ - 1) % kStepsInFlight];
  return {reinterpret_cast<const Route*>(flight.routes.get()),
          flight.route_count};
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
  flight.score_count = static_cast<int>(plan.scored_tokens.size());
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
  step_seconds_ = backend_.Seconds(flight.started, flight.done);
  const PackedResult packed =
      PackedResult::At(flight.result.get(), flight.capacity);
  drafts_ = std::span(packed.drafts, flight.drafted ? flight.streams : 0);
  scores_ = std::span(reinterpret_cast<const Choice*>(flight.scores.get()),
                      flight.score_count);
  StepResult result(flight.streams);
  for (int i = 0; i < flight.streams; ++i) {
    result[i] = {packed.emitted + i * kBlockSize,
                 static_cast<size_t>(packed.acceptances[i].commit_len)};
  }
  return result;
}

}  // namespace kdtree
