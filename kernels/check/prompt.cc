// MlaProject and MlaAttend together, for batches that list their chunks. What
// passes between the two is then the back end's own affair.

#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/check/checks.h"
#include "kernels/check/compare.h"
#include "kernels/check/scene.h"

namespace kdtree::check {
namespace {

constexpr int kHidden = 128;
constexpr int kQueryRank = 64;

struct PromptCase {
  int heads = 1;
  Layout layout;
  float scale = 0.14467963F;
  KvFormat format = KvFormat::kReal;
};

// Holds what precedes each segment. Every other cell is NaN.
HostPool PoolBefore(const Scene& scene, KvFormat format) {
  HostPool pool(1, scene.first_cell, scene.end_cell, kMlaCellDim, format);
  for (const Row& row : scene.rows) {
    if (row.is_padding() || row.index > 0) continue;
    for (int position = 0; position < row.position; ++position)
      pool.Randomize(0, scene.Cell(row.slot, position));
  }
  return pool;
}

std::vector<float> ProjectAndAttend(const Trial& trial, const PromptCase& c) {
  Rig rig(trial);
  const Scene scene(c.layout);
  std::vector<Chunk> chunks;
  for (const Row& row : std::span(scene.rows).subspan(scene.tree_rows)) {
    if (row.index == 0)
      chunks.push_back({row.slot, row.position, row.segment_rows});
  }
  Batch batch = scene.Upload(rig);
  batch.chunks = chunks.data();
  batch.chunk_count = static_cast<int>(chunks.size());
  const size_t heads = scene.rows.size() * c.heads;
  const MlaProjectParams project = {
      .x = rig.RandomReals(scene.rows.size() * kHidden),
      .batch = batch,
      .weights = {.heads = c.heads,
                  .down = rig.RandomMatrix(kQueryRank + kMlaCellDim, kHidden),
                  .query_norm = rig.RandomNorm(kQueryRank).weight,
                  .latent_norm = rig.RandomNorm(kLatentDim).weight,
                  .query_up = rig.RandomMatrix(c.heads * kQueryDim, kQueryRank),
                  .key_up = {rig.RandomBf16(c.heads * kLatentDim * kHeadDim,
                                            /*radius=*/0.0625F),
                             c.heads * kLatentDim, kHeadDim}},
      .rotary = rig.RandomRotary(kRopeDim / 2, /*amplitude=*/1.125F),
      .cache = PoolBefore(scene, c.format).Upload(rig),
      .queries = rig.PoisonedReals(heads * kMlaCellDim)};
  const MlaAttendParams attend = {
      .queries = project.queries,
      .batch = batch,
      .heads = c.heads,
      .scale = c.scale,
      .cache = project.cache,
      .value_up = rig.RandomMatrix(c.heads * kHeadDim, kLatentDim),
      .out = rig.PoisonedReals(heads * kHeadDim),
      .key_up = project.weights.key_up};
  rig.backend().PlanAttention(batch);
  rig.backend().MlaProject(project);
  rig.backend().MlaAttend(attend);
  return rig.DownloadReals(attend.out, heads * kHeadDim);
}

void CheckPrompts(const Trial& trial, const std::vector<PromptCase>& cases) {
  for (const PromptCase& c : cases) {
    const ChunkShape last = c.layout.chunks.back();
    // Three of a query and three of a key, each of which counts by the spread
    // of the scores; then a value, the probabilities and the output.
    const float spread = 13 * c.scale;
    const int roundings = 3 + static_cast<int>(6 * spread * spread);
    trial
        .About(absl::StrFormat("%d heads, %d tokens from %d", c.heads,
                               last.tokens, last.position))
        .Expect(AllClose(ProjectAndAttend(trial, c),
                         ProjectAndAttend(trial.OnCpu(), c), kHeadDim,
                         ToleranceFor(trial.backend(), roundings)));
  }
}

}  // namespace

Checks PromptChecks() {
  return {
      {"MlaOfPrompts", Size::kQuick,
       [](const Trial& trial) {
         CheckPrompts(trial, {{1, {.chunks = {{3, 290}}}}});
       }},
      {"MlaOfPromptsInPrefill", Size::kSmall,
       [](const Trial& trial) {
         CheckPrompts(
             trial,
             {{2, {{RandomTree(90, 5)}, 2, {{7, 9}, {333, 300}}}},
              {1, {.chunks = {{0, 257}}, .first_cell = kFarCell}, 0.5F}});
       }},
      {"MlaOfPromptsInFp8", Size::kSmall,
       [](const Trial& trial) {
         CheckPrompts(trial, {{.layout = {.chunks = {{333, 300}}},
                               .format = KvFormat::kFp8}});
       }},
      {"MlaOfPrompts", Size::kReal,
       [](const Trial& trial) {
         CheckPrompts(trial, {{8, {.chunks = {{0, 400}, {1000, 513}}}},
                              // Three pieces of context.
                              {1, {{RandomTree(500, 9)}, 3, {{33000, 260}}}}});
       }},
  };
}

}  // namespace kdtree::check
