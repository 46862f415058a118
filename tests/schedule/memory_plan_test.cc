#include "engine/start/memory_plan.h"

#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::AllOf;

constexpr size_t kMiB = size_t{1} << 20;
constexpr int kModelContext = 1000 * kPageTokens;

// A page takes 2 MiB in the pool, and 1 MiB more if a context can be that much
// longer. The rest takes 10,000 MiB.
absl::StatusOr<RankMemory> Measure(int pages_per_slot) {
  return RankMemory{.weights = 8000 * kMiB,
                    .drafter = 1000 * kMiB,
                    .workspace = (1000 + pages_per_slot) * kMiB,
                    .page = 2 * kMiB};
}

absl::StatusOr<MemoryPlan> Plan(const EngineOptions& options, MemoryInfo device,
                                bool on_gpu = true) {
  return PlanMemory(options, {.device = device,
                              .on_gpu = on_gpu,
                              .max_position_embeddings = kModelContext,
                              .measure = Measure});
}

// On a GPU that leaves us `mib`.
absl::StatusOr<MemoryPlan> PlanIn(size_t mib, EngineOptions options = {}) {
  options.gpu_memory_utilization = 1;
  return Plan(options, {.free = mib * kMiB, .total = mib * kMiB});
}

TEST(MemoryPlanTest, ThePoolTakesWhatTheShareLeaves) {
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan,
                       Plan({.gpu_memory_utilization = 0.75},
                            {.free = 31'000 * kMiB, .total = 40'000 * kMiB}));
  EXPECT_EQ(plan.available, 21'000 * kMiB);
  EXPECT_EQ(plan.max_model_len, kModelContext);
  EXPECT_EQ(plan.pages, 5000);
}

TEST(MemoryPlanTest, ThePoolIsNoLargerThanTheSlotsCanUse) {
  ASSERT_OK_AND_ASSIGN(
      const MemoryPlan plan,
      PlanIn(40'000, {.max_model_len = 100, .max_num_seqs = 3}));
  EXPECT_EQ(plan.max_model_len, 100);
  EXPECT_EQ(plan.pages, 3 * 4);
}

TEST(MemoryPlanTest, TheDefaultContextIsTheLongestThatFits) {
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan, PlanIn(10'300));
  EXPECT_EQ(plan.max_model_len, 100 * kPageTokens);
  EXPECT_EQ(plan.pages, 100);
  EXPECT_THAT(PlanIn(10'300, {.max_model_len = plan.max_model_len + 1}),
              FailsWith("lower --max-model-len"));
}

TEST(MemoryPlanTest, ACpuTakesLittleUnlessAsked) {
  const MemoryInfo device = {.free = 99'000 * kMiB, .total = 99'000 * kMiB};
  ASSERT_OK_AND_ASSIGN(MemoryPlan plan, Plan({}, device, /*on_gpu=*/false));
  EXPECT_EQ(plan.pages, 512);
  EXPECT_EQ(plan.max_model_len, 512 * kPageTokens);
  ASSERT_OK_AND_ASSIGN(
      plan, Plan({.max_model_len = kModelContext}, device, /*on_gpu=*/false));
  EXPECT_EQ(plan.pages, 1000);
}

TEST(MemoryPlanTest, Scenario4_7_ThePoolAlwaysHoldsAFullContext) {
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan,
                       PlanIn(40'000, {.kv_cache_tokens = 100}));
  EXPECT_EQ(plan.pages, 4);
  EXPECT_EQ(plan.max_model_len, 4 * kPageTokens);
  ASSERT_OK(PlanIn(40'000, {.max_model_len = 100, .kv_cache_tokens = 100}));
  EXPECT_THAT(PlanIn(40'000, {.max_model_len = 129, .kv_cache_tokens = 128}),
              AllOf(FailsWith("--kv-cache-tokens is 128"),
                    FailsWith("--max-model-len 129")));
}

TEST(MemoryPlanTest, Scenario5_6_TheWorkspaceComesBeforeThePool) {
  EXPECT_THAT(
      PlanIn(9500),
      AllOf(FailsWith(std::to_string(10'003 * kMiB) + " bytes are needed"),
            FailsWith(std::to_string(9500 * kMiB) + " available"),
            FailsWith("--max-num-seqs")));
}

TEST(MemoryPlanTest, ARefusalNamesWhatToChange) {
  EXPECT_THAT(PlanIn(7000), FailsWith("a device with more free memory"));
  EXPECT_THAT(PlanIn(8500), FailsWith("--speculation off"));
  EXPECT_THAT(PlanIn(15'000, {.kv_cache_tokens = 1'000'000}),
              FailsWith("lower --kv-cache-tokens to 64000"));
  EXPECT_THAT(Plan({.gpu_memory_utilization = 0.1},
                   {.free = 40'000 * kMiB, .total = 40'000 * kMiB}),
              FailsWith("raise --gpu-memory-utilization"));
  EXPECT_THAT(PlanIn(40'000, {.max_model_len = kModelContext + 1}),
              FailsWith("max_position_embeddings is 32000"));
  EXPECT_THAT(PlanIn(40'000, {.kv_cache_tokens = INT64_MAX}),
              FailsWith("the limit is"));
}

// For a pool of 100 pages, of which each of 8 ranks keeps 1 MiB on the host.
absl::StatusOr<int> HostPages(const EngineOptions& options, size_t free_mib,
                              bool on_gpu = true) {
  const MemoryPlan plan = {.max_model_len = 50 * kPageTokens,
                           .pages = 100,
                           .memory = {.host_page = kMiB}};
  return PlanHostPages(options, plan,
                       {.free = free_mib * kMiB, .on_gpu = on_gpu, .ranks = 8});
}

TEST(MemoryPlanTest, TheHostTierIsModestByDefaultAndOffWhereItAddsNothing) {
  EXPECT_EQ(HostPages({}, 16'000).value(), 500);
  EXPECT_EQ(HostPages({.nnodes = 2}, 8'000).value(), 500);
  EXPECT_EQ(HostPages({}, 1'000'000).value(), 800);
  EXPECT_EQ(HostPages({}, 3'200).value(), 0);
  EXPECT_EQ(HostPages({}, 16'000, /*on_gpu=*/false).value(), 0);
  EXPECT_EQ(HostPages({.max_num_seqs = 2}, 16'000).value(), 0);
  EXPECT_EQ(HostPages({.enable_prefix_caching = false}, 16'000).value(), 0);
}

TEST(MemoryPlanTest, AHostTierOfAGivenSizeIsMadeOrRefused) {
  EXPECT_EQ(HostPages({.kv_offloading_size = 0}, 16'000).value(), 0);
  EXPECT_EQ(HostPages({.kv_offloading_size = 1.5}, 16'000).value(), 192);
  EXPECT_THAT(HostPages({.kv_offloading_size = 0.5}, 16'000),
              FailsWith("would only copy the 800.0 MiB"));
  EXPECT_THAT(HostPages({.kv_offloading_size = 1e300}, 16'384),
              FailsWith("only 16.00 GiB of host memory"));
  EXPECT_THAT(
      HostPages({.enable_prefix_caching = false, .kv_offloading_size = 2},
                16'000),
      FailsWith("needs the prefix cache"));
}

}  // namespace
}  // namespace kdtree
