// The launchers of the kernels that write to other ranks' memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/collectives/gpu_collective.h"
#include "kernels/cuda/queue.h"
#include "kernels/ops.h"

namespace kdtree::cuda {

inline constexpr int kMaxPeers = 16;

// What one rank has been sent by one other. Starts as zeros.
struct Mailbox {
  static constexpr int kMaxBlocks = 512;
  static constexpr int kValues = kSameBitsRows * kMaxWidth;

  uint64_t flags[kMaxBlocks];  // The last round that each block has delivered.
  Bf16 payloads[2][kValues];   // Of even and odd rounds.
};

// Ranks that a kernel gave up on, or -1. In pinned memory, for the host.
struct Silence {
  int32_t sender = -1;
  int32_t owner = -1;  // Which may itself have been waiting for a sender.
};

// One rank's view of all the mailboxes.
struct Post {
  int rank = 0;
  int ranks = 0;
  Mailbox* outboxes[kMaxPeers] = {};  // This rank's, in each rank's memory.
  const Mailbox* inboxes = nullptr;   // Each rank's, in this rank's memory.
  int inbox_step = 1;                 // 0 makes them all one.
  uint64_t* progress = nullptr;       // Counts rounds. Starts as zero.
  Silence* silence = nullptr;
  uint64_t patience_ns = 0;
};

enum class Shots : uint8_t {
  kOne,  // Every rank sends all its values to every other.
  kTwo,  // Reduce-scatter, then all-gather: 2 / ranks of the bytes.
};

// Rounds each rank's sum of terms to BF16, adds those in FP32 in rank order,
// and rounds once more. The bits depend neither on `shots` nor on the batch.
void ExchangeAddNorm(Queue& queue, const Post& post, Shots shots,
                     const AddNormParams& params);

void ExchangeGather(Queue& queue, const Post& post, const void* mine, void* all,
                    size_t bytes);
void ExchangeParts(Queue& queue, const Post& post, const void* sent,
                   void* received, size_t bytes);

}  // namespace kdtree::cuda
