// Every line of inline PTX. All of it is native to sm_90, sm_100 and sm_120.
#pragma once

#include <cooperative_groups.h>

#include <cstddef>
#include <cstdint>

namespace kdtree::cuda {

// The block's dynamic shared memory, which is the only kind that kernels use.
template <typename T>
__device__ __forceinline__ T* SharedMemory() {
  extern __shared__ __align__(128) std::byte shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// The same, with an address that the compiler must keep: it would work it out
// again, from a slow register, in every loop. A whole warp calls this.
template <typename T>
__device__ __forceinline__ T* PinnedSharedMemory() {
  const auto address =
      static_cast<uint32_t>(__cvta_generic_to_shared(SharedMemory<T>()));
  return static_cast<T*>(
      __cvta_shared_to_generic(__shfl_sync(0xFFFFFFFF, address, 0)));
}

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

// The same shared variable in another block of the cluster.
template <typename T>
__device__ __forceinline__ T* InClusterBlock(T* shared, int block) {
  return cooperative_groups::this_cluster().map_shared_rank(shared, block);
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

__device__ __forceinline__ uint32_t SharedAddress(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Starts to copy 16 bytes, or to write zeros if not `present`.
__device__ __forceinline__ void CopyAsync(void* shared, const void* global,
                                          bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   SharedAddress(shared)),
               "l"(global), "r"(present ? 16 : 0)
               : "memory");
}

// The same if `wanted`, without a branch.
__device__ __forceinline__ void CopyAsyncIf(bool wanted, void* shared,
                                            const void* global, bool present) {
  asm volatile(
      "{ .reg .pred p;\n setp.ne.b32 p, %3, 0;\n"
      "@p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(
          SharedAddress(shared)),
      "l"(global), "r"(present ? 16 : 0), "r"(static_cast<int>(wanted))
      : "memory");
}

// The same for 4, 8 or 16 bytes.
template <int kBytes>
__device__ __forceinline__ void CopyBytesAsyncIf(bool wanted, void* shared,
                                                 const void* global,
                                                 bool present) {
  if constexpr (kBytes == 16) {
    CopyAsyncIf(wanted, shared, global, present);
  } else {
    asm volatile(
        "{ .reg .pred p;\n setp.ne.b32 p, %3, 0;\n"
        "@p cp.async.ca.shared.global [%0], [%1], %4, %2; }" ::"r"(
            SharedAddress(shared)),
        "l"(global), "r"(present ? kBytes : 0), "r"(static_cast<int>(wanted)),
        "n"(kBytes)
        : "memory");
  }
}

// Weights and KV pass through L2 once. Evicting them first keeps activations,
// tables and the kernels' own code there. Only for bulk copies: given a
// policy, ptxas 13.0 can turn CopyAsync into an illegal instruction.
__device__ __forceinline__ uint64_t CachePolicy(bool read_once) {
  uint64_t once;
  uint64_t often;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(often));
  return read_once ? once : often;
}

__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's commits are unfinished.
template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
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
class Meeting {
 public:
  __device__ __forceinline__ Meeting(int id, int warps)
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

// `global` and `bytes` are multiples of 16.
__device__ __forceinline__ void PrefetchToL2(const void* global,
                                             uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global),
               "r"(bytes));
}

// A load that stays where it is written, before AwaitPreviousKernel.
__device__ __forceinline__ uint4 LoadWeights(const void* global) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(global));
  return value;
}

// A load that is issued where it is written, well before its value is needed.
// Unless `wanted`, `value` stays as it is.
__device__ __forceinline__ void LoadAhead(uint4& value, const void* global,
                                          bool wanted) {
  asm volatile(
      "{ .reg .pred p;\n setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
      : "l"(global), "r"(static_cast<int>(wanted))
      : "memory");
}

// A load that stays above the branch which decides whether it is needed.
__device__ __forceinline__ uint4 LoadSharedAhead(const uint4* shared) {
  uint4 value;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(SharedAddress(shared)));
  return value;
}

// Has `value` computed here. The compiler would put that off until its first
// use, and a lone warp retires only a few hundred instructions a microsecond.
__device__ __forceinline__ int Pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename T>
__device__ __forceinline__ T* Pinned(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Loads four 8x8 BF16 matrices. Lane l names row l % 8 of matrix l / 8, and
// gets from each the elements 2 * (l % 4) and the next of row l / 4.
__device__ __forceinline__ uint4 LoadMatrices(const void* shared_row) {
  uint4 m;
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
      : "r"(SharedAddress(shared_row))
      : "memory");
  return m;
}

__device__ __forceinline__ uint4
LoadMatricesTransposed(const void* shared_row) {
  uint4 m;
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
      : "r"(SharedAddress(shared_row))
      : "memory");
  return m;
}

// c[16x8] += a[16x16] b[16x8]. With g = lane / 4 and k = 2 * (lane % 4), each
// word holds the pair at k and k + 1:
//   a = {(g, k), (g + 8, k), (g, k + 8), (g + 8, k + 8)}   as (row, column)
//   b0, b1 = rows k and k + 8 of column g
//   c = {(g, k), (g, k + 1), (g + 8, k), (g + 8, k + 1)}
__device__ __forceinline__ void Mma(float4& c, uint4 a, uint32_t b0,
                                    uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same with FP16 operands.
__device__ __forceinline__ void MmaHalves(float4& c, uint4 a, uint32_t b0,
                                          uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Two FP16 values, the first in the low half. Too large ones saturate.
__device__ __forceinline__ uint32_t PackHalves(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;"
      : "=r"(pair)
      : "f"(second), "f"(first));
  return pair;
}

// Four E4M3 codes, the first in the low byte. Too large values saturate.
__device__ __forceinline__ uint32_t PackCodes(float4 values) {
  uint32_t codes;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  return codes;
}

// Four E4M3 codes as two pairs of FP16, which is exact.
__device__ __forceinline__ uint2 CodesToHalves(uint32_t codes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high;\n mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\n cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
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

// 2^x in one instruction, exact for an integer. Results below 2^-126 are zero.
__device__ __forceinline__ float QuickExp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// (value & mask) | bits, in one instruction.
__device__ __forceinline__ uint32_t MaskAndSet(uint32_t value, uint32_t mask,
                                               uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;"
      : "=r"(result)
      : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// The bytes 2i and 2i + 1 of a word, each sign-extended to half of one.
__device__ __forceinline__ uint32_t SignExtendBytes(uint32_t word, int i) {
  uint32_t halves;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(halves)
      : "r"(word), "r"(i == 0 ? 0x9180 : 0xB3A2));
  return halves;
}

// A word holds two BF16 values, the first in its low half.
__device__ __forceinline__ uint32_t PackPair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ __forceinline__ uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// a * b + c, rounded once. Subnormal values count.
__device__ __forceinline__ uint32_t MultiplyAddPairs(uint32_t a, uint32_t b,
                                                     uint32_t c) {
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// The first or the second value of a pair, twice. As an operand of the
// arithmetic above, this costs no instruction.
__device__ __forceinline__ uint32_t Twice(uint32_t pair, bool second) {
  uint16_t values[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(values[0]), "=h"(values[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(values[second ? 1 : 0]));
  return pair;
}

}  // namespace kdtree::cuda
