#include "kernels/cuda/collectives/choice.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace kdtree::cuda {
namespace {

constexpr int kSumsInAStep = 122;
constexpr double kTolerableShare = 0.05;

// The weights that one rank reads in a step, if rows route independently.
double StepBytes(int rows, int ranks) {
  constexpr double kReplicated = 2.2e9;
  constexpr double kSplit = 18.5e9;
  constexpr double kExpertInAllLayers = 1.49e9;
  const double experts = 384 * (1 - std::pow(1 - 8.0 / 384, rows));
  return kReplicated + (kSplit + experts * kExpertInAllLayers) / ranks;
}

std::string Cell(double microseconds) {
  return microseconds == Timing::kUntimed
             ? "-"
             : absl::StrFormat("%.1f", microseconds);
}

const char* Name(Method method) {
  if (method == Method::kNccl) return "NCCL";
  return method == Method::kOneShot ? "one-shot" : "two-shot";
}

std::string Promise(std::span<const Timing> timings) {
  const auto nccl = std::ranges::find(timings, Method::kNccl, &Timing::chosen);
  if (nccl == timings.begin()) {
    return "NCCL's sums depend on the batch, so speculation and batching can "
           "change a token where two nearly tie";
  }
  return absl::StrCat("a row has the same bits in every decode step of up to ",
                      std::prev(nccl)->rows,
                      " rows; larger steps agree within rounding");
}

}  // namespace

Method Choose(const Timing& timing, int ranks, double bytes_per_second) {
  const double ours = std::min(timing.one_shot, timing.two_shots);
  if (ours == Timing::kUntimed) return Method::kNccl;
  const double step = StepBytes(timing.rows, ranks) / bytes_per_second * 1e6 +
                      kSumsInAStep * timing.nccl;
  if (kSumsInAStep * (ours - timing.nccl) > kTolerableShare * step) {
    return Method::kNccl;
  }
  return ours == timing.one_shot ? Method::kOneShot : Method::kTwoShots;
}

PeerMemory JudgeSpeed(const Timing& timing, int ranks) {
  constexpr double kBytesPerMicrosecondThroughHost = 20e3;
  const double message = 2.0 * timing.rows * kKimiWidth;
  const double sent = 2 * message * (ranks - 1) / ranks;
  return sent / timing.two_shots > kBytesPerMicrosecondThroughHost
             ? PeerMemory::kFast
             : PeerMemory::kUnproven;
}

std::string Describe(std::span<const Timing> timings) {
  std::string text = "rows      KB  one-shot  two-shot      NCCL  chosen\n";
  for (const Timing& timing : timings) {
    absl::StrAppendFormat(&text, "%4d%8d%10s%10s%10s  %s\n", timing.rows,
                          timing.rows * kKimiWidth * 2 / 1024,
                          Cell(timing.one_shot), Cell(timing.two_shots),
                          Cell(timing.nccl), Name(timing.chosen));
  }
  return absl::StrCat(text, Promise(timings), "\n");
}

}  // namespace kdtree::cuda
