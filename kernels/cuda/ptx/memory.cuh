// Inline PTX for addresses, loads and copies. Like all in this folder, it is
// native to sm_90, sm_100 and sm_120.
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

// The same shared variable in another block of the cluster.
template <typename T>
__device__ __forceinline__ T* InClusterBlock(T* shared, int block) {
  return cooperative_groups::this_cluster().map_shared_rank(shared, block);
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

}  // namespace kdtree::cuda
