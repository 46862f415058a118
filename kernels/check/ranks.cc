// The collective ops, over all ranks.

#include <cmath>

#include "absl/strings/str_format.h"
#include "kernels/check/checks.h"
#include "kernels/check/compare.h"
#include "kernels/check/sample.h"

namespace kdtree::check {
namespace {

// Whole numbers, so small that any sum over ranks is exact even in BF16.
std::vector<float> TermsOf(int rank, size_t count) {
  std::vector<float> terms = RandomValues(count, count + rank, /*radius=*/8);
  for (float& term : terms) term = std::round(term);
  return terms;
}

void CheckSum(const Trial& trial, int rows, int width, int rank, int ranks) {
  const size_t size = rows * width;
  std::vector<float> want(size);
  for (int other = 0; other < ranks; ++other) {
    const std::vector<float> terms = TermsOf(other, size);
    for (size_t i = 0; i < size; ++i) want[i] += terms[i];
  }
  Rig rig(trial.About(absl::StrFormat("sum of %d rows", rows)));
  const AddNormParams params = {.terms = rig.UploadReals(TermsOf(rank, size)),
                                .rows = rows,
                                .width = width,
                                .residual = rig.Poisoned<float>(size),
                                .first = true,
                                .norm = rig.RandomNorm(width),
                                .out = rig.PoisonedReals(size)};
  trial.backend().AllReduceAddNorm(params);
  rig.trial().Expect(AllSame(rig.Download(params.residual, size), want, width));
}

}  // namespace

void CheckAcrossRanks(const Trial& trial, int rank, int ranks) {
  for (const int rows : {1, 8, 33, kSameBitsRows, 300}) {
    CheckSum(trial, rows, kRealLimits.hidden, rank, ranks);
  }
  constexpr int kTokens = 20480;
  CheckSample(trial, kTokens, /*stream_count=*/11, /*tree_rows=*/2, rank,
              ranks);
  CheckAdjusted(trial, /*tokens=*/32 * ranks, /*masked=*/true, rank, ranks);
  CheckCandidates(trial, kTokens, {64, 0, 3}, rank, ranks);
  CheckDealtAttention(trial, rank, ranks);
}

}  // namespace kdtree::check
