#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/schedule/page_pool.h"
#include "engine/step/plan.h"

namespace kdtree {

struct CacheOptions {
  bool share_prefixes = true;
  int host_pages = 0;
  // Pages that a step restores, and that it saves for one request. For K2.6
  // that is 190 MB on each of eight ranks.
  int most_moves = 512;
};

// The pages of one running request.
class Lease {
 public:
  int32_t slot() const { return slot_; }
  int size() const { return static_cast<int>(pages_.size()); }
  bool restoring() const { return restored_ < restorable_; }

 private:
  friend class KvCache;

  int32_t slot_ = 0;
  std::vector<int32_t> pages_;
  int cached_ = 0;  // Leading pages that others may share. None is written.
  std::vector<PageGrant> grants_;    // What the device has yet to be told.
  std::vector<int32_t> host_pages_;  // Copies of its leading pages.
  int restored_ = 0;    // The pages from here to `restorable_` are yet to be
  int restorable_ = 0;  // filled from those.
};

// Gives requests their pages, and keeps what they compute for later ones. A
// page holds the KV of both models, so a hit serves the drafter too.
//
// The host's tier is a second PagePool. Pages are copied to it as soon as they
// are full, so that evicting one from the device never waits for a copy.
class KvCache {
 public:
  // What the cache has of a request's tokens. Any change to the cache voids it.
  struct Hit {
    std::vector<int32_t> pages;
    std::vector<int32_t> host_pages;
    int demand = 0;  // Available pages that it takes to hold every token.

    int device_tokens() const {
      return static_cast<int>(pages.size()) * kPageTokens;
    }
    int tokens() const {
      return std::max(device_tokens(),
                      static_cast<int>(host_pages.size()) * kPageTokens);
    }
  };

  KvCache(int pages, const CacheOptions& options);

  bool shares_prefixes() const { return share_prefixes_; }
  int available() const { return device_.available(); }

  // Never covers the last token, which must be run and so needs its own page.
  Hit Find(Prefix prefix) const;

  Lease Open(int32_t slot, Hit hit);

  // Makes `lease` hold at least `pages`. REQUIRES: enough are available.
  void Grow(Lease& lease, int pages);

  // Caches the full pages of `computed`, whose steps have been committed. Where
  // another request was first, `lease` moves to that one's page, and its own is
  // added to `spare`, to be freed once no step uses it.
  void Publish(Lease& lease, Prefix computed, std::vector<int32_t>& spare);
  void Free(std::span<const int32_t> spare) { device_.Release(spare); }

  // Adds to `plan` what must be done before the step uses `lease`.
  void Prepare(Lease& lease, StepPlan& plan);

  // Adds to `plan` the next pages that `lease` found only on the host, and
  // returns their tokens. The step restores no more than can be copied in
  // `seconds`, if that is set. REQUIRES: `lease` has grown to them.
  int Restore(Lease& lease, StepPlan& plan, std::optional<double> seconds);

  // For the next step that is run: until then none of their pages is granted.
  std::vector<PageMove> TakeSaves() { return std::exchange(saves_, {}); }

  void Close(const Lease& lease);

 private:
  void Save(Lease& lease, Prefix computed);

  const bool share_prefixes_;
  const int most_moves_;
  PagePool device_;
  PagePool host_;
  std::vector<PageMove> saves_;
};

}  // namespace kdtree
