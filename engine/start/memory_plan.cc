#include "engine/start/memory_plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "engine/schedule/pages.h"

namespace kdtree {
namespace {

// Cells are numbered in 32 bits.
constexpr int64_t kMaxPoolTokens = int64_t{1} << 30;

// A CPU shares its memory with other programs, so by default it takes little.
constexpr size_t kCpuPoolBytes = size_t{1} << 30;

// By default the host's tier takes at most a quarter of the free memory, which
// it pins, and holds at most this many times the pool.
constexpr int64_t kHostPools = 8;

std::string Size(size_t bytes) {
  const double mib = static_cast<double>(bytes) / (1 << 20);
  return mib < 1024 ? absl::StrFormat("%.1f MiB", mib)
                    : absl::StrFormat("%.2f GiB", mib / 1024);
}

// Memory that others hold counts against our share of a GPU.
size_t AvailableBytes(const EngineOptions& options, const MemoryFacts& facts) {
  if (!facts.on_gpu) return facts.device.free;
  const auto spare =
      static_cast<size_t>((1 - options.gpu_memory_utilization) *
                          static_cast<double>(facts.device.total));
  return facts.device.free - std::min(spare, facts.device.free);
}

int PagesThatFit(const RankMemory& memory, size_t available) {
  const size_t left = available - std::min(memory.Total(0), available);
  return static_cast<int>(
      std::min<size_t>(left / memory.page, kMaxPoolTokens / kPageTokens));
}

// The pool that was asked for or, failing that, the largest we would choose.
int LargestPool(const EngineOptions& options, const MemoryFacts& facts,
                const RankMemory& memory) {
  if (options.kv_cache_tokens) {
    return PagesFor(static_cast<int>(*options.kv_cache_tokens));
  }
  const size_t available = AvailableBytes(options, facts);
  const size_t modest = memory.Total(0) + kCpuPoolBytes;
  return PagesThatFit(memory,
                      facts.on_gpu ? available : std::min(available, modest));
}

// The workspace grows with the context and leaves less for the pool, so this
// takes a search. Gives one page if nothing fits.
absl::StatusOr<int> LongestContext(const EngineOptions& options,
                                   const MemoryFacts& facts) {
  int low = 1;
  int high = PagesFor(facts.max_position_embeddings);
  while (low < high) {
    const int pages = (low + high + 1) / 2;
    ASSIGN_OR_RETURN(const RankMemory memory, facts.measure(pages));
    if (pages <= LargestPool(options, facts, memory)) {
      low = pages;
    } else {
      high = pages - 1;
    }
  }
  return std::min(low * kPageTokens, facts.max_position_embeddings);
}

absl::Status CheckRequestedSizes(const EngineOptions& options,
                                 const MemoryFacts& facts) {
  const int context = options.max_model_len.value_or(0);
  const int64_t pool = options.kv_cache_tokens.value_or(kMaxPoolTokens);
  if (context > facts.max_position_embeddings) {
    return absl::InvalidArgumentError(
        absl::StrCat("--max-model-len is ", context,
                     ", but the model's max_position_embeddings is ",
                     facts.max_position_embeddings));
  }
  if (pool > kMaxPoolTokens) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--kv-cache-tokens is ", pool, ", but the limit is ", kMaxPoolTokens));
  }
  if (context > RoundUp<int64_t>(pool, kPageTokens)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--kv-cache-tokens is ", pool,
                     ", too few for one request of --max-model-len ", context));
  }
  return absl::OkStatus();
}

std::string Remedy(const EngineOptions& options, const MemoryPlan& plan) {
  if (plan.memory.weights > plan.available) {
    return "raise --tensor-parallel-size, or use a device with more free "
           "memory";
  }
  if (plan.memory.weights + plan.memory.drafter > plan.available) {
    return "pass --speculation off";
  }
  const int pages = PagesThatFit(plan.memory, plan.available);
  if (pages == 0) {
    return "lower --max-num-batched-tokens, --max-num-seqs or the tree size of "
           "--speculation";
  }
  return absl::StrCat(
      "lower ",
      options.kv_cache_tokens ? "--kv-cache-tokens" : "--max-model-len", " to ",
      pages * kPageTokens);
}

}  // namespace

absl::StatusOr<MemoryPlan> PlanMemory(const EngineOptions& options,
                                      const MemoryFacts& facts) {
  RETURN_IF_ERROR(CheckRequestedSizes(options, facts));
  MemoryPlan plan{.available = AvailableBytes(options, facts)};
  if (options.max_model_len) {
    plan.max_model_len = *options.max_model_len;
  } else {
    ASSIGN_OR_RETURN(plan.max_model_len, LongestContext(options, facts));
  }

  const int pages_per_slot = PagesFor(plan.max_model_len);
  ASSIGN_OR_RETURN(plan.memory, facts.measure(pages_per_slot));
  plan.pages = LargestPool(options, facts, plan.memory);
  if (!options.kv_cache_tokens) {
    const int64_t usable = int64_t{options.max_num_seqs} * pages_per_slot;
    plan.pages = static_cast<int>(
        std::clamp<int64_t>(plan.pages, pages_per_slot, usable));
  }

  const size_t needed = plan.memory.Total(plan.pages);
  if (needed <= plan.available) return plan;
  const bool share_is_short = needed <= facts.device.free;
  return absl::ResourceExhaustedError(absl::StrCat(
      "not enough memory: ", needed, " bytes are needed and ", plan.available,
      " available (", Describe(plan), "); ", Remedy(options, plan),
      share_is_short ? ", or raise --gpu-memory-utilization" : ""));
}

absl::StatusOr<int> PlanHostPages(const EngineOptions& options,
                                  const MemoryPlan& plan,
                                  const HostFacts& host) {
  const size_t page = plan.memory.host_page * host.ranks;
  const auto fit = static_cast<int64_t>(std::min<size_t>(
      host.free * options.nnodes / page, kMaxPoolTokens / kPageTokens));
  if (!options.kv_offloading_size) {
    const bool pool_is_ample = plan.pages >= int64_t{options.max_num_seqs} *
                                                 PagesFor(plan.max_model_len);
    if (!options.enable_prefix_caching || !host.on_gpu || pool_is_ample) {
      return 0;
    }
    // The tier holds copies, so one no larger than the pool would add nothing.
    const int64_t pages = std::min(fit / 4, kHostPools * plan.pages);
    return pages > plan.pages ? static_cast<int>(pages) : 0;
  }

  const double gib = *options.kv_offloading_size;
  const double pages = std::floor(gib * (1 << 30) / static_cast<double>(page));
  if (gib == 0) return 0;
  if (!options.enable_prefix_caching) {
    return absl::InvalidArgumentError(
        "--kv-offloading-size needs the prefix cache, which is turned off");
  }
  if (pages <= plan.pages) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--kv-offloading-size is ", gib, " GiB, and would only copy the ",
        Size(page * plan.pages), " of the KV cache; raise it, or pass 0"));
  }
  if (pages > static_cast<double>(fit)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("--kv-offloading-size is ", gib, " GiB, but only ",
                     Size(page * fit), " of host memory can be had"));
  }
  return static_cast<int>(pages);
}

std::string Describe(const MemoryPlan& plan) {
  const RankMemory& memory = plan.memory;
  return absl::StrFormat(
      "weights %s + drafter %s + workspace %s + KV cache %s for %d tokens = %s "
      "of %s",
      Size(memory.weights), Size(memory.drafter), Size(memory.workspace),
      Size(memory.page * plan.pages), plan.pages * kPageTokens,
      Size(memory.Total(plan.pages)), Size(plan.available));
}

}  // namespace kdtree
