#include "engine/schedule/kv_cache.h"

#include <algorithm>
#include <utility>

#include "engine/schedule/pages.h"

namespace kdtree {
namespace {

constexpr int kLeastRestores = 32;

// For K2.6 that is 7.5 GB/s on each rank, which any x16 link exceeds.
constexpr double kRestoresPerSecond = 20'000;

}  // namespace

KvCache::KvCache(int pages, const CacheOptions& options)
    : share_prefixes_(options.share_prefixes),
      most_moves_(options.most_moves),
      device_(pages),
      host_(options.host_pages) {}

KvCache::Hit KvCache::Find(Prefix prefix) const {
  const int length = static_cast<int>(prefix.tokens.size());
  prefix.tokens = prefix.tokens.first(length - 1);
  Hit hit = {.pages = device_.Match(prefix), .host_pages = host_.Match(prefix)};
  const auto unheld = std::ranges::partition_point(
      hit.pages, [this](int32_t page) { return device_.held(page); });
  hit.demand = PagesFor(length) - static_cast<int>(unheld - hit.pages.begin());
  return hit;
}

Lease KvCache::Open(int32_t slot, Hit hit) {
  Lease lease;
  lease.slot_ = slot;
  lease.pages_ = std::move(hit.pages);
  lease.cached_ = lease.restored_ = lease.size();
  device_.Hold(lease.pages_);
  lease.host_pages_ = std::move(hit.host_pages);
  lease.restorable_ = static_cast<int>(lease.host_pages_.size());
  host_.Hold(lease.host_pages_);
  for (int index = 0; index < lease.size(); ++index) {
    lease.grants_.push_back({slot, index, lease.pages_[index]});
  }
  return lease;
}

void KvCache::Grow(Lease& lease, int pages) {
  for (int index = lease.size(); index < pages; ++index) {
    lease.pages_.push_back(device_.Take());
    lease.grants_.push_back({lease.slot_, index, lease.pages_[index]});
  }
}

void KvCache::Publish(Lease& lease, Prefix computed,
                      std::vector<int32_t>& spare) {
  if (!share_prefixes_) return;
  while (lease.cached_ < std::ssize(computed.tokens) / kPageTokens) {
    const int index = lease.cached_++;
    const int32_t page =
        device_.Cache(computed, std::span(lease.pages_).first(index + 1));
    if (page == lease.pages_[index]) continue;
    spare.push_back(std::exchange(lease.pages_[index], page));
    lease.grants_.push_back({lease.slot_, index, page});
  }
  Save(lease, computed);
}

void KvCache::Save(Lease& lease, Prefix computed) {
  std::vector<int32_t>& copies = lease.host_pages_;
  const int end =
      std::min(lease.cached_, static_cast<int>(copies.size()) + most_moves_);
  while (std::ssize(copies) < end && host_.available() > 0) {
    const int32_t empty = copies.emplace_back(host_.Take());
    copies.back() = host_.Cache(computed, copies);
    if (copies.back() == empty) {
      saves_.push_back({lease.pages_[copies.size() - 1], empty});
    } else {
      host_.Release({&empty, 1});
    }
  }
}

int KvCache::Restore(Lease& lease, StepPlan& plan,
                     std::optional<double> seconds) {
  int most = most_moves_;
  if (seconds) {
    const int least = std::min(kLeastRestores, most);
    most = static_cast<int>(
        std::clamp<double>(*seconds * kRestoresPerSecond, least, most));
  }
  const int first = lease.restored_;
  while (lease.restoring() && std::ssize(plan.restores) < most) {
    const int index = lease.restored_++;
    plan.restores.push_back({lease.pages_[index], lease.host_pages_[index]});
  }
  return (lease.restored_ - first) * kPageTokens;
}

void KvCache::Prepare(Lease& lease, StepPlan& plan) {
  plan.grants.insert(plan.grants.end(), lease.grants_.begin(),
                     lease.grants_.end());
  lease.grants_.clear();
}

void KvCache::Close(const Lease& lease) {
  device_.Release(lease.pages_);
  host_.Release(lease.host_pages_);
}

}  // namespace kdtree
