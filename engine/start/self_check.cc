#include "engine/start/self_check.h"

#include <memory>
#include <utility>

#include "base/status.h"
#include "engine/start/placement.h"
#include "engine/step/bytes.h"
#include "kernels/cuda/backend.h"

namespace kdtree {
namespace {

using check::Outcome;
using check::Size;

constexpr char kTogether[] = "Sums and sampling across ranks";

std::string Pack(const RankFindings& findings) {
  ByteWriter writer;
  writer.Write(findings.device);
  for (const Outcome& outcome : findings.outcomes) {
    writer.Write(outcome.name);
    writer.Write(outcome.misses);
    writer.Write(outcome.first_miss);
  }
  return writer.Finish();
}

absl::StatusOr<RankFindings> Unpack(const std::string& bytes, size_t checks) {
  RankFindings findings = {.outcomes = std::vector<Outcome>(checks)};
  ByteReader reader(bytes);
  reader.Read(findings.device);
  for (Outcome& outcome : findings.outcomes) {
    reader.Read(outcome.name);
    reader.Read(outcome.misses);
    reader.Read(outcome.first_miss);
  }
  RETURN_IF_ERROR(reader.Finish());
  return findings;
}

absl::StatusOr<std::vector<RankFindings>> Gather(const EngineOptions& options,
                                                 Peers& peers,
                                                 const RankFindings& mine) {
  ASSIGN_OR_RETURN(const Peers::Parts parts,
                   peers.AllGather(Pack(mine), options.startup_timeout));
  std::vector<RankFindings> all;
  for (const std::string& part : parts) {
    ASSIGN_OR_RETURN(all.emplace_back(), Unpack(part, mine.outcomes.size()));
  }
  return all;
}

// Real shapes would only compare the CPU with itself, and slowly.
absl::StatusOr<RankFindings> CheckAlone(const EngineOptions& options,
                                        Shard shard) {
  ASSIGN_OR_RETURN(const auto small, MakeLoneBackend(options, shard));
  RETURN_IF_ERROR(small->Reserve(check::kTinyLimits));
  if (!UsesGpu(options)) {
    return RankFindings{small->name(),
                        RunAll(*small, Size::kQuick, Size::kSmall)};
  }
  // Made now, since after a fault in a kernel CUDA would refuse.
  ASSIGN_OR_RETURN(const auto real, MakeLoneBackend(options, shard));
  RETURN_IF_ERROR(real->Reserve(check::kRealLimits));
  RankFindings findings = {DescribeGpu(GpuOf(options, shard)),
                           RunAll(*small, Size::kQuick, Size::kSmall)};
  for (Outcome& outcome : RunAll(*real, Size::kReal, Size::kReal)) {
    findings.outcomes.push_back(std::move(outcome));
  }
  return findings;
}

Outcome CheckTogether(const EngineOptions& options,
                      const absl::StatusOr<std::unique_ptr<Backend>>& backend,
                      const Peers& peers, std::string& links) {
  OpLimits limits = check::kRealLimits;
  limits.kv_ranks = peers.ranks();
  const absl::Status ready =
      backend.ok() ? (*backend)->Reserve(limits) : backend.status();
  if (!ready.ok())
    return {kTogether, /*misses=*/1, std::string(ready.message())};
  links = (*backend)->DescribeLinks();
  return check::Run(**backend, kTogether, [&](const check::Trial& trial) {
    CheckAcrossRanks(trial, peers.rank(), peers.ranks());
    if (UsesGpu(options)) CheckRealProject(trial);
  });
}

absl::StatusOr<Findings> CheckAll(const EngineOptions& options, Peers& peers) {
  Findings findings;
  ASSIGN_OR_RETURN(const RankFindings mine, CheckAlone(options, peers.shard()));
  ASSIGN_OR_RETURN(findings.ranks, Gather(options, peers, mine));
  if (peers.ranks() == 1) return findings;

  // Joining the ranks runs the probe of their links. The back end is kept until
  // all have reported, since a slower rank may still need what this one sends.
  const auto backend = MakeBackend(options, peers);
  // Bad links may end the group, and the report is then needed most.
  Outcome own = CheckTogether(options, backend, peers, findings.links);
  const auto all = Gather(options, peers, {.outcomes = {own}});
  if (!all.ok() && own.misses == 0)
    own = {kTogether, /*misses=*/1, std::string(all.status().message())};
  for (int rank = 0; rank < peers.ranks(); ++rank) {
    findings.ranks[rank].outcomes.push_back(all.ok() ? (*all)[rank].outcomes[0]
                                                     : own);
  }
  return findings;
}

}  // namespace

absl::StatusOr<Findings> SelfCheck(const EngineOptions& options, Peers& peers) {
  absl::StatusOr<Findings> findings = CheckAll(options, peers);
  if (!findings.ok()) return peers.Fail(findings.status());
  return findings;
}

}  // namespace kdtree
