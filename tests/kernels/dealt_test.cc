// Attention over a cache that is dealt out, on CPU ranks.

#include "kernels/check/checks.h"
#include "tests/kernels/cpu_ranks.h"
#include "tests/kernels/rig.h"

namespace kdtree {
namespace {

TEST(KvShareTest, EachPlaceHoldsOneCellAndEachPagedCellOnePlace) {
  constexpr int kRanks = 8;
  constexpr int kPaged = 3 * kPageTokens;
  constexpr int kScratch = 5;
  std::vector<int> holders(kPaged + kScratch);
  for (int rank = 0; rank < kRanks; ++rank) {
    const KvShare share = {rank, kRanks, kPaged};
    int places = 0;
    for (int cell = 0; cell < kPaged + kScratch; ++cell) {
      if (cell <= kPaged) {
        EXPECT_EQ(share.CountBefore(cell), places);
      }
      if (!share.Holds(cell)) continue;
      EXPECT_EQ(share.Place(cell), places++);
      ++holders[cell];
    }
  }
  std::vector<int> want(kPaged, 1);
  want.resize(holders.size(), kRanks);
  EXPECT_EQ(holders, want);
}

TEST(DealtAttentionTest, Scenario3_6_AndScenario3_7_OnTheCpu) {
  for (const int ranks : {2, 8}) {
    OnCpuRanks(ranks, [](Backend& backend, Shard shard) {
      check::CheckDealtAttention(TrialOf(backend), shard.rank, shard.ranks);
    });
  }
}

}  // namespace
}  // namespace kdtree
