// How a Rank is measured, loaded and warmed up. Its steps are in rank.cc.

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
#include "engine/step/packed.h"
#include "engine/step/rank.h"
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
  RETURN_IF_ERROR(rank->AllocatePinned());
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

absl::Status Rank::AllocatePinned() {
  const StepLimits& limits = spec_.limits;
  const auto allocate = [this](Buffer& buffer, size_t bytes) -> absl::Status {
    ASSIGN_OR_RETURN(buffer, backend_.AllocatePinned(bytes));
    return absl::OkStatus();
  };
  const size_t rows = limits.tree_rows;
  const size_t routes = rows * spec_.target.num_experts_per_tok;
  const size_t mask_words = rows * layout_.mask_words.count;
  for (Flight& flight : flights_) {
    RETURN_IF_ERROR(allocate(flight.plan, PackedPlan::MaxBytes(limits)));
    RETURN_IF_ERROR(
        allocate(flight.result, PackedResult::MaxBytes(limits.slots)));
    RETURN_IF_ERROR(allocate(flight.routes, sizeof(Route) * routes));
    RETURN_IF_ERROR(allocate(flight.masks, sizeof(uint32_t) * mask_words));
    RETURN_IF_ERROR(
        allocate(flight.scores, sizeof(Choice) * limits.chunk_tokens));
  }
  return allocate(pinned_trees_, sizeof(Tree) * limits.slots);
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

}  // namespace kdtree
