// Weights: what is refused, how many bytes they take, and random ones.

#include "engine/model/loader.h"

#include <numeric>
#include <set>
#include <sstream>
#include <string>

#include "base/mapped_file.h"
#include "spdlog/sinks/ostream_sink.h"
#include "spdlog/spdlog.h"
#include "tests/checkpoint/scratch_dir.h"
#include "tests/model/harness.h"

namespace kdtree {
namespace {

using testing::AllOf;

std::string ReadFile(const std::filesystem::path& path) {
  return std::string(OrDie(MappedFile::Open(path)).contents());
}

class BadCheckpointTest : public testing::Test {
 protected:
  absl::Status LoadOrStop() {
    return Rank::Load(*MakeCpuBackend(), model_.Spec(), model_.source(), 1)
        .status();
  }

  // Also expects that no weight was copied, which the log would have said.
  absl::Status Load() {
    std::ostringstream log;
    auto& sinks = spdlog::default_logger()->sinks();
    sinks.push_back(std::make_shared<spdlog::sinks::ostream_sink_mt>(log));
    absl::Status status = LoadOrStop();
    sinks.pop_back();
    EXPECT_EQ(log.str().find("loading") != std::string::npos, status.ok());
    return status;
  }

  void ReplaceTargetFile(const std::string& bytes) {
    dir_.Write("model.safetensors", bytes);
    model_.target_weights = OrDie(Checkpoint::Open(dir_.path()));
  }

  TestModel model_ = TestModel::Tiny("deep");
  std::string file_ =
      ReadFile(TinyModelDir("deep") / "target/model.safetensors");
  ScratchDir dir_;
};

TEST_F(BadCheckpointTest, AnUntouchedCopyLoads) {
  ReplaceTargetFile(file_);
  ASSERT_OK(Load());
}

TEST_F(BadCheckpointTest, NamesAMissingTensor) {
  const std::string name = "model.layers.2.mlp.experts.4.up_proj.weight_scale";
  file_[file_.find(name)] = 'x';
  ReplaceTargetFile(file_);
  EXPECT_THAT(Load(), FailsWith("lacks tensor " + name));
}

TEST_F(BadCheckpointTest, NamesATensorOfTheWrongType) {
  const std::string name = "model.layers.1.self_attn.kv_b_proj.weight";
  file_.replace(file_.find("\"BF16\"", file_.find(name)), 6, "\"F16\" ");
  ReplaceTargetFile(file_);
  EXPECT_THAT(Load(), FailsWith(name + " is F16"));
}

TEST_F(BadCheckpointTest, NamesATensorOfTheWrongShape) {
  model_.target.n_routed_experts = 4;
  EXPECT_THAT(Load(),
              FailsWith("model.layers.0.mlp.gate.weight is BF16 [5, "
                        "256], but the config calls for BF16 [4, 256]"));
}

TEST_F(BadCheckpointTest, NamesAnInt4MatrixThatStatesAnotherShape) {
  const int64_t shape[] = {256, 32};
  const std::string_view bytes(reinterpret_cast<const char*>(shape),
                               sizeof(shape));
  file_[file_.rfind(bytes) + sizeof(int64_t)] = 30;
  ReplaceTargetFile(file_);
  EXPECT_THAT(LoadOrStop(), FailsWith("model.layers.2.mlp.experts.4.down_proj."
                                      "weight_shape holds [256, 30]"));
}

TEST_F(BadCheckpointTest, NamesAFileThatShrinksAfterItWasOpened) {
  for (const size_t size : {file_.size() - 1, file_.size() / 2, size_t{0}}) {
    ReplaceTargetFile(file_);
    const std::filesystem::path path = dir_.path() / "model.safetensors";
    std::filesystem::resize_file(path, size);
    EXPECT_THAT(LoadOrStop(), FailsWith(path.string() + ": has shrunk"));
  }
}

TEST_F(BadCheckpointTest, ChecksTheDrafterBeforeLoadingTheTarget) {
  model_.draft->target_layer_ids.push_back(1);
  EXPECT_THAT(Load(), AllOf(FailsWith("draft/model.safetensors"),
                            FailsWith("model.fc.weight")));
}

TEST(PaceTest, WaitsAfterEachLayersExpertsAndStopsIfThatFails) {
  const TestModel model = TestModel::Tiny("deep");
  int calls = 0;
  absl::Status answer;
  WeightSource source = model.source();
  source.keep_pace = [&] {
    ++calls;
    return answer;
  };
  const auto load = [&] {
    return Rank::Load(*MakeCpuBackend(), model.Spec(), source, 1).status();
  };
  ASSERT_OK(load());
  EXPECT_EQ(calls, model.target.num_hidden_layers -
                       model.target.first_k_dense_replace);
  answer = absl::UnavailableError("rank 3 is gone");
  EXPECT_EQ(load(), answer);
}

TEST(SplitTest, NamesTheSizeThatTheRanksCannotShare) {
  const TestModel model = TestModel::Tiny("wide");
  const auto measure = [&](int ranks, void (*change)(RankSpec&)) {
    RankSpec spec = model.Spec({.ranks = ranks});
    change(spec);
    return Rank::Measure(*MakeCpuBackend(), spec).status();
  };
  ASSERT_OK(measure(8, [](RankSpec&) {}));
  EXPECT_THAT(measure(17, [](RankSpec&) {}), FailsWith("1 to 16 ranks"));
  EXPECT_THAT(measure(3, [](RankSpec&) {}),
              FailsWith("num_attention_heads is 8, but must be a multiple of 3 "
                        "for 3 ranks"));
  EXPECT_THAT(measure(1, [](RankSpec& s) { s.target.vocab_size = 250; }),
              FailsWith("vocab_size is 250"));
  EXPECT_THAT(measure(1, [](RankSpec& s) { s.target.vocab_size = 48; }),
              FailsWith("vocab_size is 48, less than the 64 tokens"));
  EXPECT_THAT(measure(8, [](RankSpec& s) { s.target.intermediate_size = 128; }),
              FailsWith("intermediate_size is 128"));
  EXPECT_THAT(
      measure(8, [](RankSpec& s) { s.target.moe_intermediate_size = 128; }),
      FailsWith("moe_intermediate_size is 128"));
  EXPECT_THAT(measure(8, [](RankSpec& s) { s.draft->num_attention_heads = 4; }),
              FailsWith("drafter's num_attention_heads is 4"));
  EXPECT_THAT(measure(2, [](RankSpec& s) { s.draft->num_key_value_heads = 3; }),
              FailsWith("drafter's num_key_value_heads is 3"));
  EXPECT_THAT(measure(8, [](RankSpec& s) { s.draft->intermediate_size = 128; }),
              FailsWith("drafter's intermediate_size is 128"));
  EXPECT_THAT(measure(8, [](RankSpec& s) { s.draft->target_layer_ids = {1}; }),
              FailsWith("target_layer_ids is 128"));
}

using WeightsTest = BackendTest;
INSTANTIATE_FOR_BACKENDS(WeightsTest);

TEST_P(WeightsTest, LoadTheSameThroughTheSmallestBuffers) {
  const TestModel model = TestModel::Tiny("wide");
  const RankSpec spec = model.Spec({.rank = 5, .ranks = 8});
  const Layout sizes = Layout::At(nullptr, backend(), spec, /*pages=*/0);
  const Buffer memory = OrDie(backend().Allocate(sizes.bytes));
  const Manifest manifest =
      Layout::At(memory.get(), backend(), spec, /*pages=*/0).kimi_manifest;
  const TensorSource source = {model.source().target,
                               model.target.tensor_prefix};
  const auto load = [&](size_t buffer_bytes) {
    std::vector<std::byte> image(manifest.bytes());
    backend().Copy(memory.get(), image.data(), image.size());
    OrDie(LoadWeights(backend(), manifest, source, "a test", buffer_bytes));
    backend().Copy(image.data(), memory.get(), image.size());
    OrDie(backend().Finish());
    return image;
  };
  const std::vector<std::byte> whole = load(kUsualBufferBytes);
  EXPECT_TRUE(load(1) == whole);
  EXPECT_TRUE(load(3000) == whole);
}

// Its rows are far enough apart that they are read in several calls.
TEST_P(WeightsTest, TakeTheirColumnsOfALargeTensor) {
  constexpr int kRows = 320;
  constexpr int kCols = 4096;
  std::vector<uint16_t> values(kRows * kCols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % 65521;
  const std::string header =
      R"({"w":{"dtype":"BF16","shape":[320,4096],"data_offsets":[0,2621440]}})";
  std::string file(sizeof(uint64_t), '\0');
  file[0] = header.size();
  file += header;
  file.append(reinterpret_cast<const char*>(values.data()), 2 * values.size());
  const ScratchDir dir;
  dir.Write("model.safetensors", file);
  const Checkpoint checkpoint = OrDie(Checkpoint::Open(dir.path()));

  const Buffer memory = OrDie(backend().Allocate(kRows * 64 * sizeof(Bf16)));
  Arena arena(memory.get());
  Manifest manifest;
  ManifestWriter(backend(), arena, manifest)
      .AddMatrix(Slice::OfMatrix("w", kRows, kCols).Columns({128, 64}));
  manifest.entries.back().end = 1 << 20;  // So that one buffer holds it all.
  ASSERT_OK(LoadWeights(backend(), manifest, TensorSource{&checkpoint}, "w"));
  std::vector<uint16_t> got(kRows * 64);
  backend().Copy(got.data(), memory.get(), 2 * got.size());
  ASSERT_OK(backend().Finish());
  for (size_t i = 0; i < got.size(); ++i) {
    ASSERT_EQ(got[i], values[i / 64 * kCols + 128 + i % 64]) << i;
  }
}

TEST_P(WeightsTest, OfKimiK26TakeThePublishedBytes) {
  SKIP_WITHOUT_CONFORMANCE_DATA();
  const ScratchDir drafter;
  drafter.Write("config.json",
                ReadFile(ConformanceData() / "drafters/kimi-k2.6-dflash.json"));
  TestModel model = {.target = OrDie(LoadTargetConfig(ConformanceData() /
                                                      "configs/Kimi-K2.6"))};
  model.draft = OrDie(LoadDraftConfig(drafter.path(), model.target));

  const RankSpec spec = model.Spec({.ranks = 8});
  ASSERT_OK_AND_ASSIGN(const RankMemory memory, Rank::Measure(backend(), spec));
  EXPECT_NEAR(memory.weights, 76.2e9, 0.05e9);
  // Its layers, fc, and a second copy of the keys' and values' matrices.
  EXPECT_NEAR(memory.drafter, 0.793e9 + 0.077e9 + 0.022e9, 0.002e9);
  EXPECT_EQ(memory.page,
            kPageTokens * (61 * 576 + 6 * 256) * backend().real_size());

  // The estimate holds for a full context, whose offsets pass 32 bits.
  constexpr int kPages = 8192;
  const Layout layout = Layout::At(nullptr, backend(), spec, kPages);
  const size_t staging =
      std::max(StagingBytes(layout.kimi_manifest),
               HostTier::StagingBytes(backend(), layout.state, spec.shard));
  EXPECT_EQ(memory.Total(kPages),
            layout.bytes + staging + backend().ScratchBytes(layout.op_limits));
  ASSERT_OK(Rank::Measure(backend(), model.Spec({.rank = 15, .ranks = 16})));
}

TEST_P(WeightsTest, WhenRandomKeepRowsOnTheirOwnExpertsThrough61Layers) {
  constexpr int kRows = 32;
  TestModel model = {.target = TestModel::Tiny("wide").target};
  TargetConfig& config = model.target;
  config.num_hidden_layers = 61;
  config.num_attention_heads = 1;
  config.moe_intermediate_size = 32;
  config.n_routed_experts = 384;
  config.num_experts_per_tok = 8;
  Harness harness(
      backend(), model, {},
      {.slots = 1, .tree_rows = 1, .chunk_tokens = kRows, .pages_per_slot = 1});
  Tokens tokens(kRows);
  std::iota(tokens.begin(), tokens.end(), 0);
  harness.Step({.chunks = {{.tokens = kRows}}, .chunk_tokens = tokens});

  // Independent rows would choose 188 experts, give or take 6. A chunk's rows
  // skip the last layer's.
  const auto& routes = harness.rank().workspace().activations.routes;
  for (int layer = 1; layer < config.num_hidden_layers - 1; ++layer) {
    std::set<int> experts;
    for (const Route& route : harness.Read(routes[layer], kRows * 8)) {
      experts.insert(route.expert);
    }
    EXPECT_NEAR(experts.size(), 188, 25) << "in layer " << layer;
  }
}

}  // namespace
}  // namespace kdtree
