#include "kernels/cuda/collectives/probe.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/arena.h"
#include "kernels/cuda/collectives/choice.h"
#include "kernels/noise.h"

namespace kdtree::cuda {
namespace {

// Each round reads the terms from a later start, so that what an earlier one
// left in a mailbox is wrong.
constexpr int kStarts = 64;
constexpr int kShift = 8;
constexpr int kValues = kSameBitsRows * kKimiWidth;
constexpr int kTerms = kValues + kStarts * kShift;
constexpr int kGathered = 4096;
constexpr float kEpsilon = 1e-5F;

int Start(int round) { return round % kStarts * kShift; }

// Small integers, whose sum is exact in BF16 and in any order.
float Term(int rank, int index) {
  const uint32_t nibbles = RandomBits(/*seed=*/rank / 8, index);
  return static_cast<float>(nibbles >> (rank % 8 * 4) & 15) - 8;
}

absl::Status Wrong(const char* what, size_t index, float got, float want) {
  return absl::DataLossError(
      absl::StrCat(what, " ", index, " is ", got, ", not ", want));
}

}  // namespace

absl::StatusOr<Probe> Probe::Make(Backend& backend, Meeting& meeting,
                                  int rounds) {
  Probe probe(backend, meeting, rounds);
  const auto lay_out = [&](Arena arena) {
    probe.terms_ = arena.Take<Bf16>(kTerms);
    probe.gains_ = arena.Take<Bf16>(kKimiWidth);
    probe.out_ = arena.Take<Bf16>(kValues);
    probe.gathered_ = arena.Take<Bf16>(size_t{kGathered} * meeting.ranks());
    probe.residual_ = arena.Take<float>(kValues);
    return arena.used();
  };
  ASSIGN_OR_RETURN(probe.memory_, backend.Allocate(lay_out(Arena())));
  lay_out(Arena(probe.memory_.get()));

  std::vector<Bf16> terms(kTerms);
  probe.totals_.resize(kTerms);
  for (int i = 0, mine = meeting.rank(), all = meeting.ranks(); i < kTerms;
       ++i) {
    terms[i] = ToBf16(Term(mine, i));
    for (int rank = 0; rank < all; ++rank) probe.totals_[i] += Term(rank, i);
  }
  const std::vector<Bf16> gains(kKimiWidth, ToBf16(1));
  backend.Copy(probe.terms_, terms.data(), terms.size() * sizeof(Bf16));
  backend.Copy(probe.gains_, gains.data(), gains.size() * sizeof(Bf16));
  RETURN_IF_ERROR(meeting.Agree(backend.Finish()));
  return probe;
}

AddNormParams Probe::Params(int rows, int round) const {
  return {.terms = reinterpret_cast<Real*>(terms_ + Start(verified_ + round)),
          .rows = rows,
          .width = kKimiWidth,
          .residual = residual_,
          .first = round == 0,
          .norm = {.weight = gains_, .epsilon = kEpsilon},
          .out = reinterpret_cast<Real*>(out_)};
}

absl::Status Probe::Finish(GpuCollective& collective) {
  const absl::Status ran = backend_.Finish();
  absl::Status status = collective.Health();
  status.Update(ran);
  status = meeting_.Agree(status);
  if (!status.ok()) collective.Abort();
  return status;
}

template <typename T>
absl::StatusOr<std::vector<T>> Probe::Download(const T* array, size_t count) {
  std::vector<T> values(count);
  backend_.Copy(values.data(), array, count * sizeof(T));
  RETURN_IF_ERROR(backend_.Finish());
  return values;
}

absl::Status Probe::Verify(GpuCollective& collective, int rows) {
  verified_ += rounds_;
  const auto enqueue = [&] {
    for (int round = 0; round < rounds_; ++round) {
      collective.AllReduceAddNorm(Params(rows, round));
    }
    collective.AllGather(terms_ + Start(verified_), gathered_,
                         kGathered * sizeof(Bf16));
  };
  ASSIGN_OR_RETURN(const auto replay, backend_.Record(enqueue));
  replay();
  RETURN_IF_ERROR(Finish(collective));
  absl::Status status = CheckSums(rows);
  status.Update(CheckGathered(Start(verified_)));
  return meeting_.Agree(status);
}

absl::Status Probe::VerifyAllToAll(GpuCollective& collective) {
  const int first = Start(++verified_);
  collective.AllToAll(terms_ + first, gathered_, kGathered * sizeof(Bf16));
  RETURN_IF_ERROR(Finish(collective));
  return meeting_.Agree(CheckGathered(first + meeting_.rank() * kGathered));
}

absl::Status Probe::CheckSums(int rows) {
  const size_t count = static_cast<size_t>(rows) * kKimiWidth;
  ASSIGN_OR_RETURN(const auto residual, Download(residual_, count));
  ASSIGN_OR_RETURN(const auto out, Download(out_, count));
  for (size_t first = 0; first < count; first += kKimiWidth) {
    double squares = 0;
    for (size_t i = first; i < first + kKimiWidth; ++i) {
      float want = 0;
      for (int round = 0; round < rounds_; ++round) {
        want += totals_[i + Start(verified_ + round)];
      }
      if (residual[i] != want) return Wrong("sum", i, residual[i], want);
      squares += want * want;
    }
    const auto rms =
        static_cast<float>(std::sqrt(squares / kKimiWidth + kEpsilon));
    for (size_t i = first; i < first + kKimiWidth; ++i) {
      const float want = residual[i] / rms;
      const float got = ToFloat(out[i]);
      const bool close = std::abs(got - want) <= std::abs(want) / 128;
      if (!close) return Wrong("normalized value", i, got, want);
    }
  }
  return absl::OkStatus();
}

absl::Status Probe::CheckGathered(int first_term) {
  const int count = kGathered * meeting_.ranks();
  ASSIGN_OR_RETURN(const auto gathered, Download(gathered_, count));
  for (int i = 0; i < count; ++i) {
    const float want = Term(i / kGathered, first_term + i % kGathered);
    const float got = ToFloat(gathered[i]);
    if (got != want) return Wrong("gathered value", i, got, want);
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Probe::Time(GpuCollective& collective, int rows,
                                   int calls) {
  const auto enqueue = [&] {
    for (int round = 0; round < calls; ++round) {
      collective.AllReduceAddNorm(Params(rows, round));
    }
  };
  ASSIGN_OR_RETURN(const auto replay, backend_.Record(enqueue));
  // The first replay brings the ranks into step, and hides the launch of the
  // second, which is timed.
  replay();
  const Backend::Mark in_step = backend_.PlaceMark();
  replay();
  const Backend::Mark done = backend_.PlaceMark();
  RETURN_IF_ERROR(Finish(collective));
  const double microseconds = backend_.Seconds(in_step, done) * 1e6;
  ASSIGN_OR_RETURN(const auto all, meeting_.Gather(microseconds / calls));
  return std::ranges::max(all);
}

}  // namespace kdtree::cuda
