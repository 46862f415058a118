#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace kdtree {

// How the ranks' hosts talk while they start: to swap addresses, to agree on a
// choice, or only to wait for each other. Every rank makes the same calls in
// the same order.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;

  // Blocks until every rank has called, and returns their bytes by rank. Fails,
  // naming a rank, if one is gone or has not called within `limit`. After a
  // failure the Rendezvous is of no further use.
  virtual absl::StatusOr<std::vector<std::string>> AllGather(
      std::string mine, std::chrono::milliseconds limit) = 0;
};

}  // namespace kdtree
