#pragma once

#include <optional>

#include "engine/checkpoint/config.h"
#include "engine/model/shard.h"
#include "engine/step/plan.h"

namespace kdtree {

// All that decides what one rank holds, but for the size of its KV pool.
struct RankSpec {
  TargetConfig target;
  std::optional<DraftConfig>
      draft;  // Set if and only if limits.tree_budget is.
  Shard shard;
  StepLimits limits;
  KvFormat kv_format = KvFormat::kReal;  // Of both models' caches.
  bool deals_kv = false;  // Whether the target's is dealt out over the ranks.
};

}  // namespace kdtree
