// Checks each rank's device, and the links between them, with no model.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/options.h"
#include "engine/step/peers.h"
#include "kernels/check/run.h"

namespace kdtree {

struct RankFindings {
  std::string device;
  std::vector<check::Outcome> outcomes;  // The same checks on every rank.
};

struct Findings {
  std::vector<RankFindings> ranks;
  std::string links;  // See Backend::DescribeLinks.
};

// Collective. A miss is a finding: only what stops a rank from running its
// checks is an error, which ends `peers`.
absl::StatusOr<Findings> SelfCheck(const EngineOptions& options, Peers& peers);

}  // namespace kdtree
