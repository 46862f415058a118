// Which all-reduce serves which size. Needs no CUDA.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>

namespace kdtree::cuda {

enum class Method : uint8_t { kOneShot, kTwoShots, kNccl };

// Microseconds for one AllReduceAddNorm of Kimi's width, on the slowest rank.
struct Timing {
  static constexpr double kUntimed = std::numeric_limits<double>::infinity();

  int rows = 0;
  double one_shot = kUntimed;
  double two_shots = kUntimed;
  double nccl = kUntimed;
  Method chosen = Method::kNccl;
};

inline constexpr int kKimiWidth = 7168;

// The faster of our two forms, whose bits do not depend on the batch, unless
// NCCL would save over 5% of a step of Kimi K2 on GPUs with this memory speed.
Method Choose(const Timing& timing, int ranks, double bytes_per_second);

// What the probe has learned of writing to the other GPUs' memory.
enum class PeerMemory : uint8_t {
  kUnproven,  // It was not tried, cannot be mapped, or is slow.
  kBroken,    // It can be mapped, but loses what is written.
  kFast,      // Between all pairs, and faster than a way through host memory.
};

// From a sum in two shots, in which every rank writes to every other.
PeerMemory JudgeSpeed(const Timing& timing, int ranks);

// The table, and what it means for the bits of a row. `timings` rise in rows.
std::string Describe(std::span<const Timing> timings);

}  // namespace kdtree::cuda
