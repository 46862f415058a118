// Inline PTX by which kernels, blocks, warps and GPUs wait for one another.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/memory.cuh"

namespace kdtree::cuda {

// Waits for all earlier kernels. Until it has, a thread may write no global
// memory, and read only what is settled: written before an earlier kernel that
// did not start its successor until it had waited itself. A block with nothing
// to do may leave without waiting, but not a whole grid.
__device__ __forceinline__ void AwaitEarlierKernels() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets the next kernel start, and load its weights, as soon as there is room.
__device__ __forceinline__ void StartNextKernel() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// What most kernels do, and which settles all that came before them.
__device__ __forceinline__ void AwaitPreviousKernel() {
  AwaitEarlierKernels();
  StartNextKernel();
}

// A cluster barrier that orders only writes to a block's own shared memory
// before reads by the others. cluster.sync() also waits for all of global
// memory.
__device__ __forceinline__ void PublishSharedToCluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::
          : "memory");
}

// Keeps this block, and so its shared memory, until all of the cluster is done.
__device__ __forceinline__ void LeaveClusterTogether() {
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::
                   : "memory");
}

// These order memory between GPUs, which neither volatile nor the scope of one
// device does.
__device__ __forceinline__ void StoreRelease(uint64_t* global, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(global), "l"(value)
               : "memory");
}

__device__ __forceinline__ uint64_t LoadAcquire(const uint64_t* global) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];"
               : "=l"(value)
               : "l"(global)
               : "memory");
  return value;
}

// For a word that other blocks of this GPU change meanwhile.
__device__ __forceinline__ uint64_t LoadRelaxed(const uint64_t* global) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];"
               : "=l"(value)
               : "l"(global));
  return value;
}

__device__ __forceinline__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ __forceinline__ uint32_t Cycles() {
  uint32_t now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
  return now;
}

// Counts arrivals and the bytes of bulk copies, in rounds. Lives in shared
// memory.
class Barrier {
 public:
  // Other threads must pass __syncthreads before they use it.
  __device__ __forceinline__ void Init(int arrivals_per_round) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1;\n "
        "fence.proxy.async.shared::cta;" ::"r"(SharedAddress(this)),
        "r"(arrivals_per_round)
        : "memory");
  }

  __device__ __forceinline__ void Arrive(int arrivals) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(
                     SharedAddress(this)),
                 "r"(arrivals)
                 : "memory");
  }

  // The round will also wait for Copy to bring so many bytes.
  __device__ __forceinline__ void ArriveExpecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                     SharedAddress(this)),
                 "r"(bytes)
                 : "memory");
  }

  // The addresses and `bytes` are multiples of 16.
  __device__ __forceinline__ void Copy(void* shared, const void* global,
                                       uint32_t bytes, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::"
        "cache_hint"
        " [%1], [%2], %3, [%0], %4;" ::"r"(SharedAddress(this)),
        "r"(SharedAddress(shared)), "l"(global), "r"(bytes), "l"(policy)
        : "memory");
  }

  // Stores `value` in a block of the cluster, and counts its bytes on that
  // block's barrier. It costs no fence.
  __device__ __forceinline__ void Send(int block, float* shared, float value) {
    asm volatile(
        "{ .reg .b32 to, barrier;\n"
        "mapa.shared::cluster.u32 to, %1, %2;\n"
        "mapa.shared::cluster.u32 barrier, %0, %2;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32"
        " [to], %3, [barrier]; }" ::"r"(SharedAddress(this)),
        "r"(SharedAddress(shared)), "r"(block), "f"(value)
        : "memory");
  }

  __device__ __forceinline__ void Send(int block, float4* shared,
                                       float4 value) {
    asm volatile(
        "{ .reg .b32 barrier, to;\n"
        "mapa.shared::cluster.u32 barrier, %0, %2;\n"
        "mapa.shared::cluster.u32 to, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
        "[to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(SharedAddress(this)),
        "r"(SharedAddress(shared)), "r"(block), "f"(value.x), "f"(value.y),
        "f"(value.z), "f"(value.w)
        : "memory");
  }

  // Rounds count from 0, and round -1 is over from the start.
  __device__ __forceinline__ void Await(int round_parity) {
    asm volatile(
        "{ .reg .pred landed;\n retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 landed, [%0], %1;\n"
        "@!landed bra retry; }" ::"r"(SharedAddress(this)),
        "r"(round_parity)
        : "memory");
  }

  __device__ __forceinline__ bool IsOver(int round_parity) {
    uint32_t over;
    asm volatile(
        "{ .reg .pred p;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.b32 %0, 1, 0, p; }"
        : "=r"(over)
        : "r"(SharedAddress(this)), "r"(round_parity)
        : "memory");
    return over != 0;
  }

 private:
  uint64_t state_;
};

// Like __syncthreads, for some of a block's warps. `id` is from 1 to 15.
class TeamBarrier {
 public:
  __device__ __forceinline__ TeamBarrier(int id, int warps)
      : id_(id), threads_(32 * warps) {}

  __device__ __forceinline__ void Join() const {
    asm volatile("bar.sync %0, %1;" ::"r"(id_), "r"(threads_) : "memory");
  }

  // Whether any thread says `yes`.
  __device__ __forceinline__ bool JoinAndAskAny(bool yes) const {
    uint32_t any;
    asm volatile(
        "{ .reg .pred p;\n setp.ne.b32 p, %3, 0;\n"
        "bar.red.or.pred p, %1, %2, p;\n selp.b32 %0, 1, 0, p; }"
        : "=r"(any)
        : "r"(id_), "r"(threads_), "r"(static_cast<int>(yes))
        : "memory");
    return any != 0;
  }

 private:
  int id_;
  int threads_;
};

// Lets a later Barrier::Copy overwrite shared memory that threads have written
// or read. A barrier alone is not enough: the copy can overtake their loads.
__device__ __forceinline__ void FenceBeforeBulkCopy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Tells other blocks that this thread's writes, and those it has seen, are
// done.
__device__ __forceinline__ void Signal(int32_t* count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(count)
               : "memory");
}

// Fails the kernel, rather than hang, if they do not come in many seconds.
__device__ __forceinline__ void AwaitSignals(const int32_t* count, int wanted) {
  for (int tries = 0; tries < 1 << 26; ++tries) {
    int seen;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                 : "=r"(seen)
                 : "l"(count)
                 : "memory");
    if (seen >= wanted) return;
  }
  __trap();
}

// True in one lane. A whole warp calls this. Unlike a test of the lane's index,
// it tells the compiler that a bulk copy under it needs no loop over the lanes.
__device__ __forceinline__ bool ElectLane() {
  uint32_t elected;
  asm volatile(
      "{ .reg .pred p;\n elect.sync _|p, 0xFFFFFFFF;\n selp.b32 %0, 1, 0, p; }"
      : "=r"(elected));
  return elected != 0;
}

}  // namespace kdtree::cuda
