#include <iostream>

#include "engine/start/dry_run.h"
#include "engine/start/sizing.h"
#include "kernels/cuda/backend.h"
#include "tests/bench/k26.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kCardBytes = 97'252 * kMiB;

// Graphs, cuBLAS's code and the rest of NCCL's buffers come after the plan, and
// must fit in what it leaves.
constexpr size_t kTakenAfter = 1280 * kMiB;

TEST(K26PlanTest, EightCardsHoldTheDrafterAndTheFullContextByDefault) {
  const EngineOptions options = {.draft_model = "drafter"};
  ASSERT_OK_AND_ASSIGN(
      const RankSpec spec,
      ChooseSpec(options, K26Target(), K26Drafter(), kRankOfEight));
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan,
                       FitToDevice(options, *ImagineGpu(kCardBytes, 8), spec));
  std::cout << Describe(plan) << '\n';
  EXPECT_GT(plan.memory.drafter, 0);
  EXPECT_EQ(plan.max_model_len, 262'144);
  EXPECT_GE(plan.pages * kPageTokens, 262'144);
  EXPECT_LE(kGpuOverheadBytes + plan.memory.Total(plan.pages) + kTakenAfter,
            kCardBytes);
}

TEST(K26PlanTest, Fp8NearlyDoublesTheTokens) {
  const auto pages = [](KvCacheDtype dtype) -> absl::StatusOr<int> {
    const EngineOptions options = {.draft_model = "drafter",
                                   .kv_cache_dtype = dtype};
    ASSIGN_OR_RETURN(
        const RankSpec spec,
        ChooseSpec(options, K26Target(), K26Drafter(), kRankOfEight));
    ASSIGN_OR_RETURN(const MemoryPlan plan,
                     FitToDevice(options, *ImagineGpu(kCardBytes, 8), spec));
    std::cout << Describe(plan) << '\n';
    return plan.pages;
  };
  ASSERT_OK_AND_ASSIGN(const int bf16, pages(KvCacheDtype::kAuto));
  ASSERT_OK_AND_ASSIGN(const int fp8, pages(KvCacheDtype::kFp8));
  EXPECT_GT(fp8, 1.9 * bf16);
}

// The drafter's KV is split by heads already, so dealing does not shrink it.
TEST(K26PlanTest, DealtOutInFp8EightCardsHoldMillionsOfTokens) {
  for (const auto& [drafter, tokens] :
       {std::pair("", 4'000'000), std::pair("drafter", 3'000'000)}) {
    const EngineOptions options = {.draft_model = drafter,
                                   .kv_cache_dtype = KvCacheDtype::kFp8,
                                   .decode_context_parallel_size = 8};
    ASSERT_OK_AND_ASSIGN(
        const RankSpec spec,
        ChooseSpec(options, K26Target(), K26Drafter(), kRankOfEight));
    ASSERT_OK_AND_ASSIGN(
        const MemoryPlan plan,
        FitToDevice(options, *ImagineGpu(kCardBytes, 8), spec));
    std::cout << Describe(plan) << '\n';
    EXPECT_GT(plan.pages * kPageTokens, tokens);
  }
}

// With random weights and no other rank. The GPU must have no other user.
TEST(K26PlanTest, OneRankAllocatesWithinThePlan) {
  if (!HasNvidiaDriver()) GTEST_SKIP() << "this machine has no NVIDIA driver";
  const EngineOptions options = {.draft_model = "drafter"};
  ASSERT_OK_AND_ASSIGN(RankSpec spec, ChooseSpec(options, K26Target(),
                                                 K26Drafter(), kRankOfEight));
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan,
                       FitToDevice(options, *ImagineGpu(kCardBytes, 8), spec));
  spec.limits.pages_per_slot = plan.max_model_len / kPageTokens;
  const size_t planned = plan.memory.Total(plan.pages);

  ASSERT_OK_AND_ASSIGN(const auto backend, MakeCudaBackend());
  const MemoryInfo before = backend->memory();
  if (before.free < planned + kTakenAfter) {
    GTEST_SKIP() << "the GPU has only " << before.free / kMiB << " MiB free";
  }
  ASSERT_OK_AND_ASSIGN(const auto rank,
                       Rank::Load(*backend, spec, {}, plan.pages));
  const size_t taken = before.free - backend->memory().free;
  std::cout << "MiB: " << (before.total - before.free) / kMiB
            << " in use before, " << planned / kMiB << " planned, "
            << taken / kMiB << " taken\n";
  EXPECT_LE(taken, planned + kTakenAfter);
}

}  // namespace
}  // namespace kdtree
