// Attention over a cache that is dealt out, on ranks that share a GPU.

#include "kernels/check/checks.h"
#include "tests/kernels/gpu_ranks.h"
#include "tests/kernels/rig.h"

namespace kdtree {
namespace {

// Sixteen waiting threads can leave cuBLAS no free multiprocessor.
using GpuDealtAttentionTest = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Cuda, GpuDealtAttentionTest, testing::Values(2, 8),
                         testing::PrintToStringParamName());

TEST_P(GpuDealtAttentionTest, Scenario3_6_AndScenario3_7_AgreesWithWhole) {
  SKIP_WITHOUT_GPU();
  OnGpuRanks(GetParam(), [](Backend& backend, Rendezvous& ranks) {
    OpLimits limits = check::kTinyLimits;
    limits.heads = 8;
    limits.kv_ranks = ranks.ranks();
    ASSERT_OK(backend.Reserve(limits));
    check::CheckDealtAttention(TrialOf(backend), ranks.rank(), ranks.ranks());
  });
}

}  // namespace
}  // namespace kdtree
