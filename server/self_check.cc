#include "server/self_check.h"

#include <spdlog/spdlog.h>

#include <iostream>
#include <string>

#include "absl/strings/str_format.h"
#include "engine/start/placement.h"
#include "engine/start/self_check.h"
#include "server/log.h"

namespace kdtree {
namespace {

// A row for each check, and a column for each rank.
std::string Tabulate(const Findings& findings) {
  std::string table = absl::StrFormat("%-44s", "Check, by rank");
  for (size_t rank = 0; rank < findings.ranks.size(); ++rank) {
    absl::StrAppendFormat(&table, "%5d", rank);
  }
  const std::vector<check::Outcome>& first = findings.ranks.front().outcomes;
  for (size_t i = 0; i < first.size(); ++i) {
    absl::StrAppendFormat(&table, "\n%-44s", first[i].name);
    for (const RankFindings& rank : findings.ranks) {
      table += rank.outcomes[i].misses == 0 ? "   ok" : " MISS";
    }
  }
  return table;
}

std::string ListMisses(const Findings& findings) {
  std::string list;
  for (size_t rank = 0; rank < findings.ranks.size(); ++rank) {
    for (const auto& [name, misses, first] : findings.ranks[rank].outcomes) {
      if (misses == 0) continue;
      absl::StrAppendFormat(&list, "Rank %d, %s, first of %d: %s\n", rank, name,
                            misses, first);
    }
  }
  return list;
}

}  // namespace

int RunSelfCheck(const EngineOptions& options, Leader& leader) {
  StartLogging({});
  std::cout << "kdtree-server " KDTREE_VERSION ", built with " KDTREE_COMPILERS
            << std::endl;
  if (options.device == DeviceKind::kAuto && !UsesGpu(options)) {
    spdlog::error(
        "there is no NVIDIA driver, and so no GPU to check; to check the CPU, "
        "pass --device cpu");
    return kExitFailed;
  }
  const absl::StatusOr<Findings> findings = leader.SelfCheck(options);
  if (!findings.ok()) {
    spdlog::error("{}", std::string(findings.status().message()));
    return kExitFailed;
  }
  for (size_t rank = 0; rank < findings->ranks.size(); ++rank) {
    std::cout << "Rank " << rank << ": " << findings->ranks[rank].device
              << '\n';
  }
  std::cout << '\n' << Tabulate(*findings) << "\n\n";
  if (!findings->links.empty()) std::cout << findings->links << '\n';
  const std::string misses = ListMisses(*findings);
  std::cout << misses << (misses.empty() ? "PASSED" : "FAILED") << std::endl;
  return misses.empty() ? kExitStopped : kExitFailed;
}

}  // namespace kdtree
