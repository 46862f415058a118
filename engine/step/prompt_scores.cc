#include "engine/step/prompt_scores.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "engine/model/pass.h"

namespace kdtree {
namespace {

void UploadOneTokenMasks(Backend& backend, const Layout& layout,
                         std::span<const int32_t> tokens) {
  const WordRange words = layout.mask_words;
  std::vector<uint32_t> bits(tokens.size() * words.count);
  for (size_t row = 0; row < tokens.size(); ++row) {
    const int token = tokens[row];
    if (!layout.state.token_states.Holds(token)) continue;
    bits[row * words.count + token / 32 - words.first] = 1U << token % 32;
  }
  backend.Copy(layout.workspace.masks, bits.data(),
               std::span(bits).size_bytes());
}

// Scores `tokens`, each after a row of the batch from `first_row` on.
void ScoreBlock(Backend& backend, const Layout& layout, int first_row,
                std::span<const int32_t> tokens, Choice* out) {
  const Workspace& work = layout.workspace;
  const auto rows = static_cast<int>(tokens.size());
  UploadOneTokenMasks(backend, layout, tokens);
  const Activations block =
      layout.ActivationsFrom(first_row, backend.real_size());
  const Batch batch = {
      .rows = work.scored_rows, .size = rows, .tree_rows = rows};
  backend.Sample({.logits = Pass{backend, batch, block}.LmHead(
                      layout.kimi.vocabulary, rows),
                  .batch = batch,
                  .streams = {.items = work.scored_stream},
                  .choices = work.choices,
                  .masks = layout.mask_words.At(work.masks)});
  backend.Copy(out, work.choices, rows * sizeof(Choice));
}

}  // namespace

void ScorePrompts(Backend& backend, const Layout& layout, int tree_rows,
                  const StepPlan& plan, Choice* out) {
  if (plan.scored.empty()) return;
  const int block_rows = layout.op_limits.tree_rows;
  const std::vector<Row> rows(block_rows, {.token = 0, .stream = 0});
  backend.Copy(layout.workspace.scored_rows, rows.data(),
               std::span(rows).size_bytes());

  // The chunks may have been reordered and cut since they were planned.
  int end_row = tree_rows;
  for (const Chunk& chunk : plan.chunks) {
    const int first_row = std::exchange(end_row, end_row + chunk.tokens);
    const auto scored = std::ranges::find(
        plan.scored, chunk.slot,
        [](const ScoredChunk& each) { return each.chunk.slot; });
    if (scored == plan.scored.end()) continue;
    const Stream stream = {.top_logprobs = scored->top_logprobs,
                           .sampling = {.temperature = 0}};
    backend.Copy(layout.workspace.scored_stream, &stream, sizeof stream);
    const int first = scored->first + chunk.position - scored->chunk.position;
    for (int done = 0; done < chunk.tokens; done += block_rows) {
      const auto tokens =
          std::span(plan.scored_tokens)
              .subspan(first + done, std::min(block_rows, chunk.tokens - done));
      ScoreBlock(backend, layout, first_row + done, tokens, out + first + done);
    }
  }
}

}  // namespace kdtree
