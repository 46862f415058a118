// MlaProject and MlaAttend together, for batches that list their chunks. What
// passes between the two is then the back end's own affair.

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/check/checks.h"
#include "kernels/check/compare.h"
#include "kernels/check/scene.h"
#include "kernels/cpu/vectors.h"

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
KvPool PoolBefore(Rig& rig, const Scene& scene, KvFormat format,
                  KvShare share) {
  if (share.is_dealt()) share.dealt_cells = scene.first_scratch_cell;
  HostPool pool(1, share.Place(scene.first_cell), share.Place(scene.end_cell),
                kMlaCellDim, format);
  for (const Row& row : scene.rows) {
    const auto precedes = [&row](const Row& other) {
      return other.slot == row.slot && other.position < row.position;
    };
    if (row.is_padding() || row.index > 0 ||
        std::ranges::any_of(scene.rows, precedes)) {
      continue;
    }
    for (int position = share.rank; position < row.position;
         position += share.ranks) {
      const int cell = scene.Cell(row.slot, position);
      std::ranges::copy(RandomValues(kMlaCellDim, uint64_t{1} << 32 | cell),
                        pool.cell(0, share.Place(cell)).begin());
    }
  }
  KvPool uploaded = pool.Upload(rig);
  uploaded.share = share;
  return uploaded;
}

// Ranks differ in their queries.
std::vector<float> ProjectAndAttend(const Trial& trial, const PromptCase& c,
                                    int rank = 0, KvShare share = {}) {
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
                  .query_up = cpu::HeadOf(
                      rig.RandomMatrix((rank + 1) * c.heads * kQueryDim,
                                       kQueryRank),
                      rank, rank + 1),
                  .key_up = {rig.RandomBf16(c.heads * kLatentDim * kHeadDim,
                                            /*radius=*/0.0625F),
                             c.heads * kLatentDim, kHeadDim}},
      .rotary = rig.RandomRotary(kRopeDim / 2, /*amplitude=*/1.125F),
      .cache = PoolBefore(rig, scene, c.format, share),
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
  // Ranks that share a GPU must not allocate or free beside a collective.
  const auto await_peers = [&] {
    if (share.is_dealt()) trial.Expect(rig.backend().AwaitPeers());
  };
  await_peers();
  std::function<void()> enqueue = [&] {
    rig.backend().PlanAttention(batch, project.cache.share);
    rig.backend().MlaProject(project);
    rig.backend().MlaAttend(attend);
  };
  if (c.layout.tree_ends_chunk) {
    // In a graph each kernel starts as early as it may.
    const auto recorded = rig.backend().Record(enqueue);
    if (trial.Expect(recorded.status())) enqueue = *recorded;
  }
  enqueue();
  trial.Expect(rig.backend().Finish());
  await_peers();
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

// Against the same back end with the whole cache, which the other checks hold
// to the reference.
void CheckDealtAttention(const Trial& trial, int rank, int ranks) {
  const TreeShape chain = {251, {-1, 0, 1, 2, 3, 4, 5, 6}};
  const std::pair<const char*, PromptCase> cases[] = {
      {"empty shares", {2, {{{0}, RandomTree(1, 9)}, 2, {{0, 3}}}}},
      {"plain", {8, {.trees = {{2500}, {31}, {256}}}}},
      {"trees", {8, {{chain, RandomTree(1021, 17)}, 1, {{120, 17}}}}},
      {"huge scores", {1, {.trees = {RandomTree(300, 5)}}, /*scale=*/8}},
      {"two rounds", {1, {.trees = std::vector(33, RandomTree(30, 8))}}},
      {"both forms", {2, {{chain}, 2, {{7, 9}, {333, 300}}}}},
      {"far cells", {1, {{chain}, 0, {{3, 260}}, kFarCell * ranks}}}};
  for (auto [name, c] : cases) {
    for (const KvFormat format : {KvFormat::kReal, KvFormat::kFp8}) {
      c.format = format;
      const Trial about = trial.About(absl::StrFormat(
          "dealt out, %s%s", name, format == KvFormat::kFp8 ? ", FP8" : ""));
      const std::vector<float> want = ProjectAndAttend(about, c, rank);
      // Each side rounds the probabilities, the mixed latent and the output,
      // and one rounds what it sends.
      about.Expect(AllClose(ProjectAndAttend(about, c, rank, {rank, ranks}),
                            want, kHeadDim,
                            ToleranceFor(trial.backend(), /*roundings=*/7)));
    }
  }
}

Checks PromptChecks() {
  return {
      {"MlaOfPrompts", Size::kQuick,
       [](const Trial& trial) {
         CheckPrompts(trial, {{1, {.chunks = {{3, 290}}}}});
       }},
      {"MlaOfPromptsInPrefill", Size::kSmall,
       [](const Trial& trial) {
         CheckPrompts(trial,
                      {{2, {{RandomTree(90, 5)}, 2, {{7, 9}, {333, 300}}}}});
       }},
      {"MlaOfPromptsInPrefillToFarCells", Size::kSmall,
       [](const Trial& trial) {
         CheckPrompts(
             trial,
             {{1, {.chunks = {{0, 257}}, .first_cell = kFarCell}, 0.5F},
              {.layout = {{RandomTree(400, 5)}, 0, {{333, 300}}, kFarCell},
               .format = KvFormat::kFp8}});
       }},
      {"MlaOfAPromptAndItsFirstTree", Size::kSmall,
       [](const Trial& trial) {
         CheckPrompts(trial, {{.layout = {.trees = {RandomTree(303, 5)},
                                          .chunks = {{3, 300}},
                                          .tree_ends_chunk = true}}});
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
                              {1, {{RandomTree(500, 9)}, 3, {{33000, 260}}}},
                              // Scores that overflow a first tile's reference.
                              {1, {.chunks = {{17000, 260}}}, /*scale=*/4}});
       }},
  };
}

}  // namespace kdtree::check
