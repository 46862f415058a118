// For the host's inner loops.
#pragma once

// Compiles a function a second time for AVX2. Neither version fuses or reorders
// anything, so both give the same bits. The choice between them is made too
// early in a program's life for ThreadSanitizer.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define KDTREE_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define KDTREE_VECTORIZED
#endif

namespace kdtree {

inline constexpr int kLanes = 8;
using Lanes [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;

}  // namespace kdtree
