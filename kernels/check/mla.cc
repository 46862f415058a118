// MlaProject and MlaAttend.

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/parallel.h"
#include "kernels/check/checks.h"
#include "kernels/check/compare.h"
#include "kernels/check/scene.h"

namespace kdtree::check {
namespace {

struct ProjectCase {
  int hidden = 128;
  int heads = 1;
  int query_rank = 32;  // 0 for a single q_proj.
  int context = kTinyLimits.context;
  int first_cell = 0;
  float amplitude = 1.125F;
  KvFormat format = KvFormat::kReal;
};

std::vector<Output> RunProject(Rig& rig, const ProjectCase& c, int count,
                               MlaProjectParams params) {
  const std::vector<Row> rows = LooseRows(count, c.context, c.first_cell);
  HostPool pool(2, c.first_cell, c.first_cell + 2 * count, kMlaCellDim,
                c.format);
  const size_t row_size = c.heads * kMlaCellDim;
  params.batch = UploadLooseRows(rig, rows);
  params.cache = pool.Upload(rig);
  params.layer = pool.layers() - 1;
  params.queries = rig.PoisonedReals(count * row_size);
  rig.backend().MlaProject(params);

  pool.Download(rig, params.cache);
  std::vector<float> queries =
      rig.DownloadReals(params.queries, count * row_size);
  for (int r = 0; r < count; ++r) {
    if (rows[r].is_padding()) std::fill_n(&queries[r * row_size], row_size, 0);
  }
  return {
      {"cells", pool.TakeCells(rig.trial(), rows, params.layer), kMlaCellDim,
       /*roundings=*/2},
      {"queries", std::move(queries), kMlaCellDim, /*roundings=*/4}};
}

RunRows SetUpProject(Rig& rig, const ProjectCase& c, int most_rows) {
  const bool low_rank = c.query_rank > 0;
  const int queries = c.heads * kQueryDim;
  const MlaWeights weights = {
      .heads = c.heads,
      .down = rig.RandomMatrix(
          (low_rank ? c.query_rank : queries) + kMlaCellDim, c.hidden),
      .query_norm = low_rank ? rig.RandomNorm(c.query_rank).weight : nullptr,
      .latent_norm = rig.RandomNorm(kLatentDim).weight,
      .query_up = low_rank ? rig.RandomMatrix(queries, c.query_rank) : Matrix{},
      .key_up = rig.RandomMatrix(c.heads * kLatentDim, kHeadDim)};
  const Rotary rotary = rig.RandomRotary(kRopeDim / 2, c.amplitude);
  // With a variance of 1, a missing norm would hardly show.
  Real* x = rig.UploadReals(
      RandomValues(most_rows * c.hidden, rig.NextSeed(), /*radius=*/1.25F));
  return [=, &rig](int rows) {
    return RunProject(rig, c, rows,
                      {.x = rig.Advance(x, (most_rows - rows) * c.hidden),
                       .weights = weights,
                       .rotary = rotary});
  };
}

void CheckProject(const Trial& trial, const ProjectCase& c,
                  const std::vector<int>& row_counts) {
  const std::string subject = absl::StrFormat(
      "hidden %d, %d heads, query rank %d", c.hidden, c.heads, c.query_rank);
  ExpectRowsMatch(trial.About(subject), row_counts, [&](Rig& rig) {
    return SetUpProject(rig, c, row_counts[0]);
  });
}

// E4M3 moves a value by at most 2^-4 of itself. The rotated key is far larger
// than the latent or far smaller, so one scale for both would ruin a part.
void CheckProjectToFp8(const Trial& trial) {
  for (const float amplitude : {0x1p-14F, 0x1p14F}) {
    const auto cells = [&](const Trial& on, KvFormat format) {
      constexpr int kRows = 9;
      Rig rig(on);
      const ProjectCase c = {.amplitude = amplitude, .format = format};
      return SetUpProject(rig, c, kRows)(kRows)[0].values;
    };
    trial.Expect(AllClose(cells(trial, KvFormat::kFp8),
                          cells(trial.OnCpu(), KvFormat::kReal), kRopeDim,
                          {.of_value = 0x1p-4, .of_rms = 2e-4}));
  }
}

struct AttendCase {
  const char* name;
  int heads;
  Layout layout;
  float query_radius = 1;  // Scores have a deviation of twice this.

  std::string Subject() const {
    return absl::StrFormat("%s, %d heads", name, heads);
  }
};

constexpr float kScale = 0.14467963F;

// The inputs of MlaAttend, in which all that no row may see is NaN.
//
// Among thousands of cells, a wrong one in a tree would be lost in rounding. So
// every other query favors the batch's own cells, through their last element.
struct Attention {
  Attention(const AttendCase& c, KvFormat format)
      : heads(c.heads),
        scene(c.layout),
        // Small scenes show that the layer counts. Large ones save its time.
        pool(scene.end_cell < 8192 ? 2 : 1, scene.first_cell, scene.end_cell,
             kMlaCellDim, format),
        layer(pool.layers() - 1),
        queries(RandomValues(scene.rows.size() * heads * kMlaCellDim,
                             /*seed=*/77, c.query_radius)) {
    for (size_t r = 0; r < scene.rows.size(); ++r) {
      const Row& row = scene.rows[r];
      float* query = &queries[r * heads * kMlaCellDim];
      if (row.is_padding()) {
        std::fill_n(query, heads * kMlaCellDim, kNan);
        continue;
      }
      for (int head = 0; head < heads; ++head) {
        query[(head + 1) * kMlaCellDim - 1] = (r + head) % 2 == 0 ? 8 : 0;
      }
      FillCell(row.cell, std::round(std::log(row.position + 1.0F)));
      if (row.index > 0) continue;
      ParallelRanges(row.position, 20 * kMlaCellDim, [&](int first, int end) {
        for (int position = first; position < end; ++position) {
          FillCell(scene.Cell(row.slot, position), /*favor=*/0);
        }
      });
    }
  }

  void FillCell(int cell, float favor) {
    pool.Randomize(layer, cell);
    const std::span<float> values = pool.cell(layer, cell);
    values.back() = favor;
    if (pool.format() == KvFormat::kReal) return;
    // Neighbors get different scales.
    for (float& value : values.first(kLatentDim))
      value /= static_cast<float>(1 << cell % 3);
  }

  int heads;
  Scene scene;
  HostPool pool;
  int layer;
  std::vector<float> queries;
};

std::vector<float> Attend(const Trial& trial, const Attention& a,
                          bool may_be_plain = true) {
  Rig rig(trial);
  Batch batch = a.scene.Upload(rig);
  batch.plain = batch.plain && may_be_plain;
  const size_t size = batch.size * a.heads * kHeadDim;
  MlaAttendParams params = {
      .queries = rig.UploadReals(a.queries),
      .batch = batch,
      .heads = a.heads,
      .scale = kScale,
      .cache = a.pool.Upload(rig),
      .layer = a.layer,
      .value_up = rig.RandomMatrix(a.heads * kHeadDim, kLatentDim)};
  trial.backend().PlanAttention(batch, params.cache.share);
  // Only a GPU has a plan to reuse, and the reference is slow.
  std::vector<std::vector<float>> layers(trial.backend().name() == "cpu" ? 1
                                                                         : 2);
  for (std::vector<float>& result : layers) {
    params.out = rig.PoisonedReals(size);
    trial.backend().MlaAttend(params);
    result = rig.DownloadReals(params.out, size);
  }
  trial.About("on reusing a plan")
      .Expect(AllSame(layers.back(), layers.front(), kHeadDim));
  return layers[0];
}

void CheckAttend(const Trial& trial, const std::vector<AttendCase>& cases,
                 KvFormat format = KvFormat::kReal) {
  for (const AttendCase& c : cases) {
    Attention attention(c, format);
    const std::vector<float> got = Attend(trial, attention);
    if (format == KvFormat::kFp8) attention.pool = attention.pool.Decoded();
    // The probabilities, a partial result, the mixed latent and the output.
    trial.About(c.Subject())
        .Expect(AllClose(got, Attend(trial.OnCpu(), attention), kHeadDim,
                         ToleranceFor(trial.backend(), /*roundings=*/4)));
  }
}

// Makes each row the root of a slot of its own, whose pages hold its path.
Attention AsPlainDecoding(Attention trees) {
  Attention plain = trees;
  const Scene& old = trees.scene;
  Scene& scene = plain.scene;
  const int size = std::ssize(old.rows);
  int next_page = CeilDiv(old.end_cell, kPageTokens);
  plain.pool =
      HostPool(trees.pool.layers(), 0, (next_page + 2 * size) * kPageTokens,
               kMlaCellDim, trees.pool.format());
  const auto copy = [&](int from, int to) {
    std::ranges::copy(trees.pool.cell(trees.layer, from),
                      plain.pool.cell(plain.layer, to).begin());
  };
  for (int cell = 0; cell < old.end_cell; ++cell) copy(cell, cell);

  scene.tree_rows = size;
  scene.pages.clear();
  for (int r = 0; r < size; ++r) {
    const Row& row = old.rows[r];
    const auto pages = old.pages.begin() + row.slot * old.pages_per_slot;
    scene.pages.insert(scene.pages.end(), pages, pages + old.pages_per_slot);
    if (row.is_padding()) continue;
    // The pages before the root's are shared.
    const int root = row.position - row.depth;
    for (int p = root - root % kPageTokens; p <= row.position; ++p) {
      if (p % kPageTokens == 0) {
        scene.pages[r * scene.pages_per_slot + p / kPageTokens] = next_page++;
      }
      copy(p <= root ? old.Cell(row.slot, p)
                     : old.rows[r - row.index + row.path[p - root]].cell,
           scene.Cell(r, p));
    }
    scene.rows[r] = {.token = row.token,
                     .position = row.position,
                     .slot = r,
                     .cell = scene.Cell(r, row.position),
                     .stream = r,
                     .segment_rows = 1};
  }
  return plain;
}

void CheckAttendBits(const Trial& trial, const std::vector<AttendCase>& cases,
                     KvFormat format = KvFormat::kReal) {
  for (const AttendCase& c : cases) {
    const Trial about = trial.About(c.Subject());
    const Attention trees(c, format);
    const std::vector<float> want = Attend(trial, trees);
    Attention plain = AsPlainDecoding(trees);
    about.About("as roots of a plain batch")
        .Expect(AllSame(Attend(trial, plain), want, kHeadDim));
    about.About("as roots of a batch that is not marked plain")
        .Expect(AllSame(Attend(trial, plain, /*may_be_plain=*/false), want,
                        kHeadDim));

    plain.scene.rows.resize(1);
    plain.scene.tree_rows = 1;
    plain.queries.resize(c.heads * kMlaCellDim);
    about.About("the first row alone")
        .Expect(AllSame(Attend(trial, plain),
                        std::span(want).first(c.heads * kHeadDim), kHeadDim));
  }
}

// Roots at positions first, first + step, ...
std::vector<TreeShape> Roots(int count, int first, int step) {
  std::vector<TreeShape> roots(count);
  for (int i = 0; i < count; ++i) roots[i].position = first + i * step;
  return roots;
}

std::vector<TreeShape> Forest(int count, int rows, int first, int step) {
  std::vector<TreeShape> trees = Roots(count, first, step);
  for (TreeShape& tree : trees) tree = RandomTree(tree.position, rows);
  return trees;
}

TreeShape Chain(int position) { return {position, {-1, 0, 1, 2, 3, 4, 5, 6}}; }

}  // namespace

void CheckRealProject(const Trial& trial) {
  CheckProject(trial,
               {.hidden = 7168,
                .heads = 8,
                .query_rank = 1536,
                .context = kRealLimits.context},
               kAllRows);
}

Checks MlaChecks() {
  return {
      {"MlaProject", Size::kQuick,
       [](const Trial& trial) { CheckProject(trial, {}, kManyRows); }},
      {"MlaProjectWithMoreHeads", Size::kSmall,
       [](const Trial& trial) {
         CheckProject(trial, {.heads = 2, .query_rank = 96}, kFewRows);
         CheckProject(trial, {.hidden = 256, .heads = 8, .query_rank = 128},
                      kFewRows);
         CheckProject(trial, {.heads = 16, .query_rank = 64}, {3, 1});
       }},
      {"MlaProjectWithoutQueryLora", Size::kSmall,
       [](const Trial& trial) {
         CheckProject(trial, {.heads = 16, .query_rank = 0}, kFewRows);
         CheckProject(trial, {.query_rank = 0}, kPrefillRows);
       }},
      {"MlaProjectInPrefill", Size::kSmall,
       [](const Trial& trial) {
         CheckProject(trial, {.heads = 2}, kPrefillRows);
       }},
      {"MlaProjectToFarCells", Size::kSmall,
       [](const Trial& trial) {
         CheckProject(trial, {.first_cell = kFarCell}, {3});
       }},
      {"MlaProject", Size::kReal, CheckRealProject},
      {"MlaAttend", Size::kQuick,
       [](const Trial& trial) {
         CheckAttend(trial, {{"plain", 8, {.trees = {{300}, {31}}}},
                             {"trees and a chunk",
                              8,
                              {{RandomTree(126, 8), {40}}, 3, {{20, 17}}}}});
       }},
      {"MlaAttendInPlainDecoding", Size::kSmall,
       [](const Trial& trial) {
         CheckAttend(
             trial,
             {{"first token", 8, {.trees = {{0}}}},
              {"edges", 2, {{{31}, {32}, {127}, {128}, {129}}, /*padding=*/3}},
              {"one head", 1, {.trees = Roots(9, 1, 9)}},
              {"long", 8, {.trees = {{1100}}}},
              {"two head tiles", 16, {.trees = {{70}, {260}}}},
              {"huge scores", 8, {.trees = {{300}}}, /*query_radius=*/64}});
       }},
      {"MlaAttendInTrees", Size::kSmall,
       [](const Trial& trial) {
         CheckAttend(
             trial,
             {{"no prefix", 8, {.trees = {RandomTree(0, 9)}}},
              {"chains over edges",
               2,
               {.trees = {Chain(28), Chain(127), Chain(250)}}},
              {"widest", 1, {.trees = {RandomTree(125, kMaxTreeRows)}}},
              {"uneven", 8, {{RandomTree(61, 3), {5}, RandomTree(510, 17)}, 3}},
              {"two head tiles", 16, {.trees = {RandomTree(30, 5)}}}});
       }},
      {"MlaAttendInChunks", Size::kSmall,
       [](const Trial& trial) {
         CheckAttend(
             trial,
             {{"cold", 2, {.chunks = {{0, 70}}}},
              {"warm and cold", 8, {.chunks = {{250, 9}, {0, 1}, {0, 3}}}},
              {"after trees",
               2,
               {{RandomTree(126, 8), {40}}, 3, {{120, 17}, {0, 5}}}}});
       }},
      {"MlaAttendInPrefill", Size::kSmall,
       [](const Trial& trial) {
         CheckAttend(trial, {{"mixed", 1, {{Chain(90)}, 2, {{3, 290}}}}});
       }},
      {"MlaAttendToFarCells", Size::kSmall,
       [](const Trial& trial) {
         CheckAttend(
             trial, {{"far",
                      2,
                      {.trees = {RandomTree(40, 5)}, .first_cell = kFarCell}}});
       }},
      {"MlaAttendHasTheBitsOfPlain", Size::kSmall,
       [](const Trial& trial) {
         CheckAttendBits(
             trial,
             {{"over 128", 8, {.trees = {Chain(124)}}},
              {"over pages", 1, {{RandomTree(29, 17), RandomTree(0, 4)}, 2}},
              {"huge scores", 2, {.trees = {Chain(700)}}, /*query_radius=*/64},
              {"over 256",
               2,
               {.trees = {RandomTree(254, 9)}, .chunks = {{30, 4}}}}});
       }},
      {"MlaProjectToFp8", Size::kQuick, CheckProjectToFp8},
      {"MlaAttendToFp8", Size::kQuick,
       [](const Trial& trial) {
         CheckAttend(
             trial,
             {{"plain", 8, {.trees = {{140}}}},
              {"trees and a chunk", 2, {{RandomTree(62, 8)}, 1, {{20, 17}}}}},
             KvFormat::kFp8);
       }},
      {"MlaAttendToFp8HasTheBitsOfPlain", Size::kSmall,
       [](const Trial& trial) {
         CheckAttendBits(trial, {{"over 256", 8, {{RandomTree(254, 9)}, 2}}},
                         KvFormat::kFp8);
       }},
      {"MlaAttendToFp8", Size::kReal,
       [](const Trial& trial) {
         CheckAttend(trial,
                     {{"longest", 8, {.trees = {{40000}}}},
                      {"32 small", 8, {.trees = Forest(32, 8, 500, 1)}},
                      {"warm", 8, {.chunks = {{8900, 33}}}}},
                     KvFormat::kFp8);
         CheckAttendBits(trial,
                         {{"longest", 8, {.trees = {RandomTree(32765, 17)}}}},
                         KvFormat::kFp8);
       }},
      {"MlaAttendInPlainDecoding", Size::kReal,
       [](const Trial& trial) {
         CheckAttend(trial, {{"longest", 8, {.trees = {{40000}}}},
                             {"8 streams", 8, {.trees = Roots(8, 0, 1285)}},
                             {"33 streams", 8, {Roots(33, 1000, 3), 7}},
                             {"256 streams", 8, {.trees = Roots(256, 0, 1)}}});
       }},
      {"MlaAttendInTrees", Size::kReal,
       [](const Trial& trial) {
         CheckAttend(trial,
                     {{"longest", 8, {.trees = {RandomTree(39997, 9)}}},
                      {"widest", 8, {{RandomTree(8190, kMaxTreeRows)}, 5}},
                      {"32 small", 8, {.trees = Forest(32, 8, 500, 1)}},
                      {"over 256 rows", 8, {Forest(17, 17, 120, 129), 11}}});
       }},
      {"MlaAttendInChunks", Size::kReal,
       [](const Trial& trial) {
         CheckAttend(trial, {{"cold", 8, {.chunks = {{0, 1000}}}},
                             {"warm", 8, {.chunks = {{8900, 33}, {0, 130}}}},
                             {"after trees",
                              8,
                              {Forest(3, 9, 1020, 2048), 5, {{2000, 300}}}}});
       }},
      {"MlaAttendHasTheBitsOfPlain", Size::kReal,
       [](const Trial& trial) {
         CheckAttendBits(
             trial,
             {{"longest", 8, {.trees = {RandomTree(32765, 17)}}},
              {"widest", 8, {.trees = {RandomTree(8189, kMaxTreeRows)}}},
              {"powers of two",
               8,
               {.trees = {Chain(4092), Chain(2044), Chain(1020), Chain(508)}}},
              {"256 rows", 8, {.trees = Forest(32, 8, 1000, 1)}},
              {"large scores", 8, {.trees = Forest(32, 4, 1000, 1)}, 8},
              {"huge scores", 8, {.trees = Forest(32, 4, 1000, 1)}, 64}});
       }},
  };
}

}  // namespace kdtree::check
