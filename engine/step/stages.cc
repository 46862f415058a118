#include "engine/step/stages.h"

#include <algorithm>
#include <initializer_list>

#include "engine/step/halves.h"

namespace kdtree {

Streams Stages::StreamsUpTo(int capacity) const {
  const PackedPlan plan = PackedPlan::At(layout_.workspace.plan, {});
  return {.items = plan.streams,
          .count = &plan.header->stream_count,
          .capacity = std::min(capacity, spec_.limits.slots)};
}

void Stages::Apply(const StepPlan& plan) const {
  if (plan.grants.empty() && plan.resets.empty()) return;
  const PackedPlan packed = PackedPlan::At(layout_.workspace.plan, plan);
  ops_.ApplyPlan({.grants = packed.grants,
                  .grant_count = static_cast<int>(plan.grants.size()),
                  .resets = packed.resets,
                  .reset_count = static_cast<int>(plan.resets.size()),
                  .page_table = layout_.state.page_table,
                  .cursors = layout_.state.cursors});
}

void Stages::Draft(int capacity) const {
  const RequestState& state = layout_.state;
  const Workspace& work = layout_.workspace;
  const Vocabulary& vocabulary = layout_.kimi.vocabulary;
  const Streams streams = StreamsUpTo(capacity);
  const Batch blocks = {.rows = work.rows,
                        .size = streams.capacity * kBlockSize,
                        .page_table = state.page_table};
  const Pass pass = {ops_, blocks, work.activations};

  ops_.DraftBlocks({.streams = streams,
                    .cursors = state.cursors,
                    .mask_token = spec_.draft->mask_token_id,
                    .rows = blocks.rows});
  RunDflashBlocks(pass, *layout_.dflash, vocabulary, state.draft_kv,
                  &header()->variant);
  ops_.TopCandidates({.logits = pass.LmHead(vocabulary, blocks.size),
                      .streams = streams,
                      .candidates = work.candidates,
                      .cursors = state.cursors});
}

void Stages::Verify(int tree_rows, bool drafted, const StepPlan& plan,
                    int leading_chunks,
                    const std::function<void()>& after_model) const {
  const Streams streams = StreamsUpTo(tree_rows);
  const bool has_trees = tree_rows > 0;
  if (has_trees) BuildTrees(streams, drafted);
  const Pass pass = PackRows(streams, tree_rows, drafted, plan);
  RunTarget(pass, leading_chunks, /*outputs_chunks=*/!plan.scored.empty());
  if (after_model) after_model();
  if (has_trees) pass.LmHead(layout_.kimi.vocabulary, tree_rows);
  StoreDraftContext(pass);
}

Batch Stages::BatchOf(int tree_rows, bool drafted, const StepPlan& plan) const {
  return {.rows = layout_.workspace.rows,
          .size = tree_rows + static_cast<int>(plan.chunk_tokens.size()),
          .tree_rows = tree_rows,
          .plain = !drafted && plan.chunks.empty(),
          .page_table = layout_.state.page_table};
}

void Stages::Choose(const Batch& batch, bool drafted, TokenMasks masks) const {
  if (batch.tree_rows == 0) return;
  const Workspace& work = layout_.workspace;
  const Streams streams = StreamsUpTo(batch.tree_rows);
  ops_.Sample({.logits = {.data = work.activations.logits,
                          .first_token = layout_.kimi.vocabulary.first_token,
                          .tokens = layout_.op_limits.vocabulary},
               .batch = batch,
               .streams = streams,
               .choices = work.choices,
               .states = layout_.state.token_states,
               .masks = masks});
  Accept(streams, batch, drafted);
}

void Stages::Rehearse() const {
  const Pass pass = PackRows(StreamsUpTo(1), layout_.op_limits.rows,
                             /*drafted=*/spec_.draft.has_value(), {});
  RunTarget(pass, /*leading_chunks=*/0, /*outputs_chunks=*/false);
  StoreDraftContext(pass);
}

const PlanHeader* Stages::header() const {
  return PackedPlan::At(layout_.workspace.plan, {}).header;
}

void Stages::BuildTrees(Streams streams, bool drafted) const {
  const Workspace& work = layout_.workspace;
  DraftRecord* records =
      drafted ? PackedResult::At(work.result, streams.capacity).drafts
              : nullptr;
  ops_.BuildTrees({.streams = streams,
                   .cursors = layout_.state.cursors,
                   .candidates = work.candidates,
                   .trees = work.trees,
                   .records = records});
  if (!drafted) return;
  ops_.PruneTrees({.streams = streams,
                   .records = records,
                   .pruning = &header()->pruning,
                   .trees = work.trees});
}

Pass Stages::PackRows(Streams streams, int tree_rows, bool drafted,
                      const StepPlan& plan) const {
  const RequestState& state = layout_.state;
  const Workspace& work = layout_.workspace;
  const PackedPlan packed = PackedPlan::At(work.plan, plan);
  Batch batch = BatchOf(tree_rows, drafted, plan);
  batch.chunks = plan.chunks.data();
  batch.chunk_count = static_cast<int>(plan.chunks.size());
  ops_.PackRows({.streams = streams,
                 .cursors = state.cursors,
                 .trees = work.trees,
                 .chunks = packed.chunks,
                 .chunk_count = batch.chunk_count,
                 .chunk_tokens = packed.chunk_tokens,
                 .first_scratch_cell = state.first_scratch_cell,
                 .batch = batch,
                 .first_rows = work.first_rows});
  return {ops_, batch, work.activations};
}

void Stages::RunTarget(const Pass& pass, int leading_chunks,
                       bool outputs_chunks) const {
  const auto run = [&](std::initializer_list<Pass> passes) {
    RunKimi(passes, layout_.kimi, layout_.state.target_kv, layout_.taps,
            outputs_chunks);
  };
  if (leading_chunks == 0) return run({pass});
  const auto [leader, follower] = Halve(pass.batch, leading_chunks);
  run({{ops_, leader, layout_.ActivationsFrom(follower.size, ops_.real_size())},
       {ops_, follower, pass.a}});
}

// Rejected rows get context too: it goes to scratch cells, and costs less than
// gathering the accepted rows would.
void Stages::StoreDraftContext(const Pass& pass) const {
  if (!layout_.dflash) return;
  RunDflashContext(pass, *layout_.dflash, layout_.state.draft_kv);
}

void Stages::Accept(Streams streams, const Batch& batch, bool drafted) const {
  const RequestState& state = layout_.state;
  const Workspace& work = layout_.workspace;
  const PackedResult result = PackedResult::At(work.result, streams.capacity);
  ops_.AcceptTrees({.streams = streams,
                    .trees = work.trees,
                    .first_rows = work.first_rows,
                    .choices = work.choices,
                    .cursors = state.cursors,
                    .acceptances = result.acceptances,
                    .emitted = result.emitted,
                    .states = state.token_states});
  if (!drafted) return;
  ops_.CompactKv({.streams = streams,
                  .batch = batch,
                  .first_rows = work.first_rows,
                  .acceptances = result.acceptances,
                  .target = state.target_kv,
                  .draft = state.draft_kv});
}

}  // namespace kdtree
