#include "server/options.h"

#include <filesystem>
#include <vector>

#include "base/api_key_source.h"
#include "base/status.h"
#include "server/address.h"
#include "server/hub_cache.h"
#include "server/refusal.h"

namespace kdtree {
namespace {

using Given = absl::FunctionRef<bool(const char* flag)>;

// Replaces each model that was given with the folder that it names.
absl::Status FindModels(Given given, ServerOptions& options) {
  EngineOptions& engine = options.engine;
  const bool loads = !options.dry_run && !options.self_check &&
                     engine.load_format != LoadFormat::kDummy;
  const auto find = [&](const char* flag, std::filesystem::path& model) {
    if (!given(flag)) return absl::OkStatus();
    const absl::StatusOr<std::filesystem::path> folder =
        FindModelFolder(model, loads ? Needed::kWeights : Needed::kConfig);
    if (!folder.ok()) return Refuse(flag, folder.status().message());
    model = *folder;
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(find("--model", engine.model));
  return find("--draft-model", engine.draft_model);
}

absl::Status CheckMachines(Given given, int nnodes, const RankOptions& ranks) {
  if (ranks.node_rank >= nnodes) {
    return Refuse("--node-rank", "must be less than --nnodes ", nnodes);
  }
  if (ranks.node_rank > 0 && ranks.master_port == 0) {
    return Refuse("--master-port", "can be 0 only on machine 0");
  }
  if (nnodes > 1 && ranks.secret_file.empty()) {
    return Refuse("--nnodes", "needs --rank-secret-file");
  }
  for (const char* flag :
       {"--master-addr", "--master-port", "--rank-secret-file"}) {
    if (nnodes == 1 && given(flag)) {
      return Refuse(flag, "needs --nnodes 2 or more");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Access> LoadAccess(const AccessFlags& flags,
                                  const std::string& host) {
  ASSIGN_OR_RETURN(const std::vector<std::string> keys,
                   ReadApiKeys(flags.key_file));
  Access access = {.keys = ApiKeys(keys)};
  if (!flags.tls.certificates.empty()) {
    ASSIGN_OR_RETURN(access.tls, ReadTls(flags.tls));
  }
  if (access.keys.empty() && !access.needs_certificate() &&
      !flags.allow_unauthenticated && !IsLoopback(host)) {
    return Refuse("--host", "'", host,
                  "' is not on loopback, so it needs --api-key-file, ",
                  kApiKeyVariable,
                  ", --ssl-ca-certs or --allow-unauthenticated");
  }
  return access;
}

}  // namespace

absl::Status CompleteOptions(const AccessFlags& access, Given given,
                             ServerOptions& options) {
  const EngineOptions& engine = options.engine;
  if (!options.self_check && engine.model.empty()) {
    return absl::InvalidArgumentError("--model is required");
  }
  if (options.served_model_name.empty()) {
    options.served_model_name = engine.model;
  }
  RETURN_IF_ERROR(FindModels(given, options));
  RETURN_IF_ERROR(CheckMachines(given, engine.nnodes, options.ranks));
  if (options.dry_run &&
      (engine.device == DeviceKind::kCpu || engine.share_gpu)) {
    return Refuse("--dry-run",
                  "plans a GPU for each rank, so it takes neither --device cpu "
                  "nor --share-gpu");
  }
  if (options.ranks.leads() && !options.self_check && !options.dry_run) {
    ASSIGN_OR_RETURN(options.grpc.access,
                     LoadAccess(access, options.grpc.host));
  }
  options.openai.http.host = options.grpc.host;
  options.openai.http.access = options.grpc.access;
  return absl::OkStatus();
}

}  // namespace kdtree
