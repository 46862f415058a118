// The tree kernels against the NumPy references of write_cases.py. Each file is
// one test on each back end.

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <string>
#include <tuple>
#include <vector>

#include "base/check.h"
#include "tests/kernels/rig.h"
#include "tests/kernels/suites.h"
#include "tests/refs/kdtr_io.h"

namespace kdtree {
namespace {

using check::Layout;
using std::filesystem::path;
using testing::ElementsAreArray;
using testing::FieldsAre;

using Case = std::tuple<Device, path>;

// Without any, GoogleTest fails the suite for having no instance.
std::vector<path> CaseFiles(const char* kernel) {
  std::error_code missing;
  std::vector<path> files(
      std::filesystem::directory_iterator(KdtrDir() / kernel, missing), {});
  std::ranges::sort(files);
  return files;
}

std::string CaseName(const testing::TestParamInfo<Case>& info) {
  return std::get<path>(info.param).stem();
}

#define INSTANTIATE_FOR_FILES(prefix, suite, kernel)          \
  INSTANTIATE_TEST_SUITE_P(                                   \
      prefix, suite,                                          \
      testing::Combine(testing::Values(Device::k##prefix),    \
                       testing::ValuesIn(CaseFiles(kernel))), \
      CaseName)

class ReferenceTest : public DeviceTest,
                      public testing::WithParamInterface<Case> {
 protected:
  Device device() const override { return std::get<Device>(GetParam()); }

  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    ASSERT_OK(backend().Reserve(kTinyLimits));
    ASSERT_OK_AND_ASSIGN(file_, Kdtr::Read(std::get<path>(GetParam())));
  }

  template <typename T>
  KdtrArray<T> Array(const std::string& name) const {
    absl::StatusOr<KdtrArray<T>> array = file_.Get<T>(name);
    EXPECT_EQ(array.status(), absl::OkStatus());
    CHECK(array.ok());
    return *std::move(array);
  }

  // One stream's part of an array.
  template <typename T = int32_t>
  std::vector<T> Part(const std::string& name, int stream) const {
    const auto [shape, values] = Array<T>(name);
    const size_t size = values.size() / shape[0];
    return {values.begin() + stream * size,
            values.begin() + (stream + 1) * size};
  }

  int Scalar(const std::string& name, int stream) const {
    return Part(name, stream)[0];
  }

 private:
  Kdtr file_;
};

// Stream s has slot count - s, as in a Scene. Arrays by stream have room for
// the stale one that Rig::UploadStreams adds.
class TreeTest : public ReferenceTest {
 protected:
  int count() const { return Array<int32_t>("actual").shape[0]; }
  int Slot(int stream) const { return count() - stream; }
  static int Position(int stream) { return 27 + stream; }

  BuildTreesParams BuildParams(Rig& rig) const {
    const std::vector<uint32_t> shape = Array<float>("candidate_logprob").shape;
    const int depths = shape[1];
    const int width = shape[2];
    std::vector<Stream> streams(count());
    std::vector<Cursor> cursors(count() + 1);
    std::vector<Candidates> candidates(count() + 1);
    for (int s = 0; s < count(); ++s) {
      streams[s] = {.slot = Slot(s),
                    .budget = Scalar("budget", s),
                    .width = width,
                    .top_logprobs = kMaxTopTokens};
      cursors[Slot(s)] = {Position(s), Scalar("root_token", s)};
      // The places left unset claim to be certain, so reading one shows.
      const std::vector<int32_t> tokens = Part("candidate_token", s);
      const std::vector<float> logprobs = Part<float>("candidate_logprob", s);
      for (int i = 0; i < depths * width; ++i) {
        candidates[s].at[i / width][i % width] = {tokens[i], logprobs[i]};
      }
    }
    return {rig.UploadStreams(streams), rig.Upload(cursors),
            rig.Upload(candidates), depths, rig.Poisoned<Tree>(count() + 1)};
  }

  Tree ExpectedTree(int s) const {
    Tree tree = {.actual = Scalar("actual", s)};
    std::ranges::copy(Part("token", s), tree.token);
    std::ranges::copy(Part("depth", s), tree.depth);
    std::ranges::copy(Part("parent", s), tree.parent);
    std::ranges::copy(Part("next_token", s), tree.next_token);
    std::ranges::copy(Part("next_sibling", s), tree.next_sibling);
    std::memcpy(tree.visible, Part<uint64_t>("visible", s).data(),
                sizeof(tree.visible));
    return tree;
  }

  void ExpectTrees(Rig& rig, const Tree* trees) const {
    const std::vector<Tree> got = rig.Download(trees, count() + 1);
    EXPECT_EQ(got.back().actual, -1) << "past the last stream";
    for (int s = 0; s < count(); ++s) {
      SCOPED_TRACE(s);
      const Tree want = ExpectedTree(s);
      ASSERT_EQ(got[s].actual, want.actual);
      ASSERT_THAT(got[s].token, ElementsAreArray(want.token));
      ASSERT_THAT(got[s].depth, ElementsAreArray(want.depth));
      ASSERT_THAT(got[s].parent, ElementsAreArray(want.parent));
      ASSERT_THAT(got[s].next_token, ElementsAreArray(want.next_token));
      ASSERT_THAT(got[s].next_sibling, ElementsAreArray(want.next_sibling));
      for (int row = 0; row < kMaxTreeRows; ++row) {
        ASSERT_THAT(got[s].visible[row], ElementsAreArray(want.visible[row]));
      }
    }
  }

  // The trees end to end, then the end of the last.
  std::vector<int32_t> FirstRows() const {
    std::vector<int32_t> first_rows = {0};
    for (const int rows : Array<int32_t>("actual").values) {
      first_rows.push_back(first_rows.back() + rows);
    }
    return first_rows;
  }

  // Without its inputs but the choices, each of which is marked with its row.
  AcceptTreesParams AcceptParams(Rig& rig) const {
    std::vector<Choice> choices;
    for (int s = 0; s < count(); ++s) {
      const std::vector<int32_t> target = Part("target", s);
      for (const int token : std::span(target).first(Scalar("actual", s))) {
        Choice& choice = choices.emplace_back();
        choice.chosen = {token, /*logprob=*/-0.5F};
        choice.top[kMaxTopTokens - 1].token = std::ssize(choices) - 1;
      }
    }
    return {.choices = rig.Upload(choices),
            .acceptances = rig.Poisoned<Acceptance>(count() + 1),
            .emitted = rig.Poisoned<Choice>((count() + 1) * kBlockSize)};
  }

  // The batch rows that a stream keeps, from its root down.
  std::vector<int> KeptRows(int s) const {
    std::vector<int> rows = {FirstRows()[s]};
    for (const int row : Part("accepted_path", s)) {
      if (row >= 0) rows.push_back(rows[0] + row);
    }
    return rows;
  }

  void ExpectAcceptances(Rig& rig, const AcceptTreesParams& params) const {
    const auto got = rig.Download(params.acceptances, count() + 1);
    const auto cursors = rig.Download(params.cursors, count() + 1);
    const auto emitted = rig.Download(params.emitted, count() * kBlockSize);
    EXPECT_EQ(got.back().accept_len, -1) << "past the last stream";
    for (int s = 0; s < count(); ++s) {
      SCOPED_TRACE(s);
      const int length = Scalar("accept_len", s);
      const int bonus = Scalar("bonus", s);
      ASSERT_EQ(got[s].accept_len, length);
      ASSERT_EQ(got[s].commit_len, length);
      ASSERT_EQ(got[s].bonus, bonus);
      ASSERT_THAT(got[s].accepted_path,
                  ElementsAreArray(Part("accepted_path", s)));
      ASSERT_THAT(got[s].proposed, ElementsAreArray(Part("proposed", s)));
      ASSERT_THAT(cursors[Slot(s)], FieldsAre(Position(s) + length, bonus));
      for (int i = 0; i < length; ++i) {
        const Choice& choice = emitted[s * kBlockSize + i];
        ASSERT_THAT(choice.chosen, FieldsAre(got[s].proposed[i], -0.5F));
        ASSERT_EQ(choice.top[kMaxTopTokens - 1].token, KeptRows(s)[i]);
      }
    }
  }
};

using TreeBuild = TreeTest;
INSTANTIATE_FOR_FILES(Cpu, TreeBuild, "tree_build");
INSTANTIATE_FOR_FILES(Cuda, TreeBuild, "tree_build");

TEST_P(TreeBuild, MatchesNumPy) {
  Rig rig(backend());
  const BuildTreesParams params = BuildParams(rig);
  backend().BuildTrees(params);
  ExpectTrees(rig, params.trees);
}

using TreeAccept = TreeTest;
INSTANTIATE_FOR_FILES(Cpu, TreeAccept, "tree_accept");
INSTANTIATE_FOR_FILES(Cuda, TreeAccept, "tree_accept");

TEST_P(TreeAccept, MatchesNumPy) {
  std::vector<Stream> streams(count());
  std::vector<Cursor> cursors(count() + 1);
  std::vector<Tree> trees(count() + 1);
  for (int s = 0; s < count(); ++s) {
    trees[s] = ExpectedTree(s);
    streams[s] = {.slot = Slot(s), .top_logprobs = kMaxTopTokens};
    cursors[Slot(s)] = {Position(s), trees[s].token[0]};
  }
  Rig rig(backend());
  AcceptTreesParams params = AcceptParams(rig);
  params.streams = rig.UploadStreams(streams);
  params.trees = rig.Upload(trees);
  params.first_rows = rig.Upload(FirstRows());
  params.cursors = rig.Upload(cursors);
  backend().AcceptTrees(params);
  ExpectAcceptances(rig, params);
}

using Chained = TreeTest;
INSTANTIATE_FOR_FILES(Cpu, Chained, "chained");
INSTANTIATE_FOR_FILES(Cuda, Chained, "chained");

// Build, pack, accept and compact as one graph, with no host between them.
TEST_P(Chained, MatchesNumPy) {
  Layout layout = {.padding = 3};
  for (int s = 0; s < count(); ++s) {
    layout.trees.push_back({Position(s), Part("parent", s)});
    layout.trees[s].parents.resize(Scalar("actual", s));
  }
  const Scene scene(layout);
  HostPool pool(/*layers=*/2, 0, scene.end_cell, /*width=*/2 * kHeadDim);
  for (const Row& row : std::span(scene.rows).first(FirstRows().back())) {
    for (const int layer : {0, 1}) pool.Randomize(layer, row.cell);
  }

  Rig rig(backend());
  Batch batch = scene.Upload(rig);
  batch.rows = rig.Poisoned<Row>(batch.size);
  auto* first_rows = rig.Poisoned<int32_t>(count() + 1);
  const KvPool cache = pool.Upload(rig);
  const BuildTreesParams build = BuildParams(rig);
  AcceptTreesParams accept = AcceptParams(rig);
  accept.streams = build.streams;
  accept.trees = build.trees;
  accept.first_rows = first_rows;
  accept.cursors = const_cast<Cursor*>(build.cursors);
  const auto enqueue = [&] {
    backend().BuildTrees(build);
    backend().PackRows({.streams = build.streams,
                        .cursors = build.cursors,
                        .trees = build.trees,
                        .first_scratch_cell = scene.first_scratch_cell,
                        .batch = batch,
                        .first_rows = first_rows});
    backend().AcceptTrees(accept);
    backend().CompactKv(
        {build.streams, batch, first_rows, accept.acceptances, cache});
  };
  ASSERT_OK_AND_ASSIGN(const auto step, backend().Record(enqueue));
  step();
  ExpectTrees(rig, build.trees);
  ExpectAcceptances(rig, accept);

  HostPool want = pool;
  for (int s = 0; s < count(); ++s) {
    int position = Position(s);
    for (const int r : KeptRows(s)) {
      const int cell = scene.Cell(Slot(s), position++);
      for (const int layer : {0, 1}) {
        std::ranges::copy(pool.cell(layer, scene.rows[r].cell),
                          want.cell(layer, cell).begin());
      }
    }
  }
  pool.Download(rig, cache);
  EXPECT_TRUE(AllSame(pool.values(), want.values(), cache.width));
}

using VerifyAttn = ReferenceTest;
INSTANTIATE_FOR_FILES(Cpu, VerifyAttn, "verify_attn");
INSTANTIATE_FOR_FILES(Cuda, VerifyAttn, "verify_attn");

TEST_P(VerifyAttn, MatchesNumPy) {
  const auto [shape, want] = Array<float>("out");
  const int rows = shape[0];
  const int heads = shape[1];
  const int prefix = Array<int32_t>("prefix").values[0];
  const Scene scene({.trees = {{prefix, Array<int32_t>("parent").values}}});

  // write_cases.py draws the same three arrays.
  const auto queries = RandomValues(rows * heads * kMlaCellDim, /*seed=*/1, 1);
  const auto cells = RandomValues((prefix + rows) * kMlaCellDim, /*seed=*/2, 2);
  const auto value_up =
      RandomValues(heads * kHeadDim * kLatentDim, /*seed=*/3, 0.125F);

  HostPool pool(/*layers=*/1, 0, scene.end_cell, kMlaCellDim);
  for (int i = 0; i < prefix + rows; ++i) {
    const int cell = i < prefix ? scene.Cell(scene.rows[0].slot, i)
                                : scene.rows[i - prefix].cell;
    std::copy_n(&cells[i * kMlaCellDim], kMlaCellDim,
                pool.cell(0, cell).begin());
  }
  Rig rig(backend());
  const MlaAttendParams params = {
      .queries = rig.UploadReals(queries),
      .batch = scene.Upload(rig),
      .heads = heads,
      .scale = Array<float>("scale").values[0],
      .cache = pool.Upload(rig),
      .value_up = {rig.UploadBf16(value_up), heads * kHeadDim, kLatentDim},
      .out = rig.PoisonedReals(want.size())};
  backend().PlanAttention(params.batch, params.cache.share);
  backend().MlaAttend(params);
  EXPECT_TRUE(AllClose(rig.DownloadReals(params.out, want.size()), want,
                       kHeadDim, ToleranceFor(backend(), /*roundings=*/4)));
}

TEST(KdtrTest, RefusesDamagedFilesAndWrongRequests) {
  ASSERT_OK_AND_ASSIGN(const MappedFile file,
                       MappedFile::Open(KdtrDir() / "tree_build/ties.kdtr"));
  const std::string bytes(file.contents());
  for (size_t size = 0; size < bytes.size(); ++size) {
    ASSERT_FALSE(Kdtr::Parse(bytes.substr(0, size)).ok()) << size << " bytes";
  }
  EXPECT_THAT(Kdtr::Parse(bytes + "x").status(), FailsWith("after the last"));
  EXPECT_THAT(Kdtr::Parse("x" + bytes).status(), FailsWith("not a KDTR file"));

  ASSERT_OK_AND_ASSIGN(const Kdtr kdtr, Kdtr::Parse(bytes));
  EXPECT_THAT(kdtr.Get<float>("budget").status(),
              FailsWith("holds i4, not f4"));
  EXPECT_THAT(kdtr.Get<float>("other").status(), FailsWith("no array other"));
}

}  // namespace
}  // namespace kdtree
