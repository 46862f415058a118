// StoreDraftKv and DraftAttend.

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/check/checks.h"
#include "kernels/check/compare.h"
#include "kernels/check/scene.h"

namespace kdtree::check {
namespace {

constexpr float kAmplitude = 1.41589F;

struct StoreCase {
  int layers = 1;
  int kv_heads = 1;
  int context = kTinyLimits.context;
  int first_cell = 0;
  KvFormat format = KvFormat::kReal;
  float amplitude = kAmplitude;
};

RunRows SetUpStore(Rig& rig, const StoreCase& c, int most_rows) {
  const int width = c.kv_heads * 2 * kHeadDim;
  const Norm norms = rig.RandomNorm(c.layers * kHeadDim);
  const Rotary rotary = rig.RandomRotary(kHeadDim / 2, c.amplitude);
  Real* kv = rig.RandomReals(most_rows * c.layers * width);
  return [=, &rig](int count) -> std::vector<Output> {
    const std::vector<Row> rows = LooseRows(count, c.context, c.first_cell);
    HostPool pool(c.layers, c.first_cell, c.first_cell + 2 * count, width,
                  c.format);
    const KvPool cache = pool.Upload(rig);
    rig.backend().StoreDraftKv(
        {.kv = rig.Advance(kv, (most_rows - count) * c.layers * width),
         .batch = UploadLooseRows(rig, rows),
         .key_norms = norms,
         .rotary = rotary,
         .cache = cache});
    pool.Download(rig, cache);
    return {{"cells", pool.TakeCells(rig.trial(), rows, /*first_layer=*/0),
             kHeadDim,
             /*roundings=*/2}};
  };
}

void CheckStore(const Trial& trial, const StoreCase& c,
                const std::vector<int>& row_counts) {
  const std::string subject =
      absl::StrFormat("%d layers, %d KV heads", c.layers, c.kv_heads);
  ExpectRowsMatch(trial.About(subject), row_counts,
                  [&](Rig& rig) { return SetUpStore(rig, c, row_counts[0]); });
}

// E4M3 moves what would have been stored by at most 2^-4 of itself. The key is
// far larger than the value or far smaller, so one scale would ruin one of
// them.
void CheckStoreToFp8(const Trial& trial, StoreCase c) {
  for (const float amplitude : {0x1p-14F, 0x1p11F}) {
    const auto cells = [&](KvFormat format) {
      constexpr int kRows = 9;
      Rig rig(trial);
      c.amplitude = amplitude;
      c.format = format;
      return SetUpStore(rig, c, kRows)(kRows)[0].values;
    };
    trial.Expect(AllClose(cells(KvFormat::kFp8), cells(KvFormat::kReal),
                          kHeadDim, {.of_value = 0x1p-4, .of_rms = 2e-4}));
  }
}

constexpr int kAbsent = -1;

struct BlockCase {
  int heads = 8;
  int kv_heads = 1;
  std::vector<int> roots;  // Each block's position, or kAbsent for padding.
  int first_cell = 0;
  int window = 0;
  DraftVariant variant;
  KvFormat format = KvFormat::kReal;
};

// Gives neighbouring keys and values different scales.
void VaryScales(std::span<float> cell, int position) {
  for (int i = 0; i < std::ssize(cell); ++i)
    cell[i] /= static_cast<float>(1 << (position + i / kHeadDim) % 3);
}

std::vector<float> AttendBlocks(const Trial& trial, const BlockCase& c) {
  Layout layout = {.first_cell = c.first_cell};
  for (const int root : c.roots) layout.trees.push_back({std::max(root, 0)});
  Scene scene(layout);
  HostPool pool(2, scene.first_cell, scene.end_cell, c.kv_heads * 2 * kHeadDim,
                c.format);
  const int layer = pool.layers() - 1;

  std::vector<Row> blocks(c.roots.size() * kBlockSize);
  for (const Row& root : scene.rows) {
    if (c.roots[root.stream] == kAbsent) continue;
    const int first =
        c.window == 0 ? 0 : std::max(root.position - c.window + 1, 0);
    for (int position = first; position < root.position; ++position) {
      const int cell = scene.Cell(root.slot, position);
      pool.Randomize(layer, cell);
      if (c.format == KvFormat::kFp8)
        VaryScales(pool.cell(layer, cell), position);
    }
    for (int i = 0; i < kBlockSize; ++i) {
      blocks[root.stream * kBlockSize + i] = {.token = i,
                                              .position = root.position + i,
                                              .slot = root.slot,
                                              .stream = root.stream,
                                              .index = i,
                                              .segment_rows = kBlockSize};
    }
  }
  scene.rows = blocks;
  scene.tree_rows = 0;

  Rig rig(trial);
  const size_t size = blocks.size() * c.heads * kHeadDim;
  const DraftAttendParams params = {
      .qkv = rig.RandomReals(blocks.size() * (c.heads + 2 * c.kv_heads) *
                             kHeadDim),
      .batch = scene.Upload(rig),
      .heads = c.heads,
      .kv_heads = c.kv_heads,
      .query_norm = rig.RandomNorm(kHeadDim),
      .key_norm = rig.RandomNorm(kHeadDim),
      .rotary = rig.RandomRotary(kHeadDim / 2, kAmplitude),
      .cache = pool.Upload(rig),
      .layer = layer,
      .out = rig.PoisonedReals(size),
      .window = c.window,
      .variant = rig.Upload<DraftVariant>({c.variant})};
  trial.backend().DraftAttend(params);
  return rig.DownloadReals(params.out, size);
}

void CheckBlocks(const Trial& trial, const BlockCase& c) {
  // The probabilities, a partial result and the output round once each. A query
  // and a key count four times: they move scores whose deviation is near 2.
  trial
      .About(absl::StrFormat("%d heads, %d KV heads, roots at %s", c.heads,
                             c.kv_heads, absl::StrJoin(c.roots, " ")))
      .Expect(AllClose(AttendBlocks(trial, c), AttendBlocks(trial.OnCpu(), c),
                       kHeadDim,
                       ToleranceFor(trial.backend(), /*roundings=*/11)));
}

// With a root at 102, the window's first page is hidden from all rows but one.
void CheckWindows(const Trial& trial) {
  for (const bool causal : {false, true}) {
    for (const int window : {8, 40}) {
      CheckBlocks(trial, {.heads = 2,
                          .roots = {102, 0, 5, 39, 40, kAbsent, 300},
                          .window = window,
                          .variant = {0.5F, causal}});
    }
  }
  CheckBlocks(trial, {.roots = {700}, .window = 190});
}

void CheckFp8Blocks(const Trial& trial, const std::vector<BlockCase>& cases) {
  for (BlockCase c : cases) {
    c.format = KvFormat::kFp8;
    CheckBlocks(trial, c);
  }
}

// Marks the rows that differ. They are 60 to 67 positions past the first token.
void CheckWhatVariantsHide(const Trial& trial) {
  const auto expect = [&](BlockCase a, BlockCase b, const std::string& want) {
    a.roots = b.roots = {60};
    a.heads = b.heads = 1;
    const std::vector<float> first = AttendBlocks(trial, a);
    const std::vector<float> second = AttendBlocks(trial, b);
    std::string got;
    for (int i = 0; i < kBlockSize * kHeadDim; i += kHeadDim) {
      got +=
          std::equal(&first[i], &first[i] + kHeadDim, &second[i]) ? '.' : 'x';
    }
    trial.Expect(got == want,
                 absl::StrFormat("changed rows %s, not %s", got, want));
  };
  expect({.window = 68}, {}, "........");
  expect({.window = 64}, {}, "....xxxx");
  expect({.window = 20}, {.window = 20, .variant = {.causal = true}},
         "xxxxxxx.");
  expect({}, {.variant = {.causal = true}}, "........");
  expect({}, {.variant = {.score_gain = 2}}, "xxxxxxxx");
}

void CheckDraftAttend(const Trial& trial) {
  CheckBlocks(trial, {.roots = {40000}});
  CheckBlocks(trial, {.roots = {9000, 0, 1024, kAbsent, 4095, 17, 2049}});
  CheckBlocks(trial, {.roots = {40000, 2047, 2054},
                      .window = 2048,
                      .variant = {.causal = true}});
  BlockCase crowd;
  for (int i = 0; i < 70; ++i) crowd.roots.push_back(i * 13);
  CheckBlocks(trial, crowd);
}

}  // namespace

Checks DraftChecks() {
  return {
      {"StoreDraftKv", Size::kQuick,
       [](const Trial& trial) {
         CheckStore(trial, {.layers = 2}, {70, 9, 1});
         CheckStore(trial, {.layers = 3, .kv_heads = 4}, kFewRows);
       }},
      {"StoreDraftKvToFarCells", Size::kSmall,
       [](const Trial& trial) {
         CheckStore(trial, {.first_cell = kFarCell}, {3});
       }},
      {"StoreDraftKv", Size::kReal,
       [](const Trial& trial) {
         CheckStore(trial, {.layers = 6, .context = kRealLimits.context},
                    kAllRows);
       }},
      {"DraftAttend", Size::kQuick,
       [](const Trial& trial) {
         CheckBlocks(trial, {.roots = {0}});
         CheckBlocks(trial, {.roots = {600, kAbsent, 1}});
         CheckBlocks(trial, {.heads = 1, .roots = {31, 32, 33, 128, kAbsent}});
         CheckBlocks(trial,
                     {.heads = 2, .kv_heads = 2, .roots = {kAbsent, 127}});
         CheckBlocks(trial, {.heads = 8, .kv_heads = 2, .roots = {70, 257}});
       }},
      {"DraftAttendInAWindow", Size::kQuick, CheckWindows},
      {"DraftAttendVariants", Size::kSmall, CheckWhatVariantsHide},
      {"DraftAttendToFarCells", Size::kSmall,
       [](const Trial& trial) {
         CheckBlocks(trial, {.roots = {40}, .first_cell = kFarCell});
       }},
      {"DraftAttend", Size::kReal, CheckDraftAttend},
      {"StoreDraftKvToFp8", Size::kQuick,
       [](const Trial& trial) {
         CheckStoreToFp8(trial, {.layers = 3, .kv_heads = 2});
       }},
      {"DraftAttendToFp8", Size::kQuick,
       [](const Trial& trial) {
         CheckFp8Blocks(trial, {{.roots = {600, kAbsent, 1, 0}},
                                {.kv_heads = 2, .roots = {31, 32, 257}},
                                {.roots = {102, 300}, .window = 40}});
       }},
      {"DraftKvInFp8ToFarCells", Size::kSmall,
       [](const Trial& trial) {
         constexpr int kFirstCell = 2 * kFarCell;  // These cells are narrower.
         CheckStoreToFp8(trial, {.first_cell = kFirstCell});
         CheckFp8Blocks(trial, {{.roots = {40}, .first_cell = kFirstCell}});
       }},
      {"DraftAttendToFp8", Size::kReal,
       [](const Trial& trial) {
         CheckFp8Blocks(trial, {{.roots = {40000, 0, 1024, 17}},
                                {.roots = std::vector(70, 900)}});
       }},
  };
}

}  // namespace kdtree::check
