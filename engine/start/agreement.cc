#include "engine/start/agreement.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/mapped_file.h"
#include "base/status.h"
#include "engine/schedule/budget.h"
#include "engine/start/placement.h"
#include "engine/step/bytes.h"
#include "engine/step/checksum.h"
#include "kernels/cuda/backend.h"

namespace kdtree {
namespace {

// Values by the name of their flag or file.
using Setup = std::map<std::string, std::string>;

// Releases of a model differ in their weights alone, and in nearly every one,
// so a few stretches of each file tell them apart. A config is read whole.
absl::StatusOr<std::string> Fingerprint(const std::filesystem::path& path) {
  constexpr size_t kSamples = 16;
  constexpr size_t kSampleBytes = 4096;
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  const std::string_view contents = file.contents();
  const size_t stride = std::max(contents.size() / kSamples, kSampleBytes);
  Checksum checksum;
  for (size_t at = 0; at < contents.size(); at += stride) {
    checksum.AddBytes(contents.substr(at, kSampleBytes));
  }
  return absl::StrCat(contents.size(), " bytes with fingerprint ",
                      absl::Hex(checksum.value(), absl::kZeroPad16));
}

absl::Status AddFiles(const std::string& flag, const std::filesystem::path& dir,
                      LoadFormat format, Setup& setup) {
  std::error_code error;  // Loading reports a folder that is not there.
  for (const auto& entry : std::filesystem::directory_iterator(dir, error)) {
    const std::filesystem::path name = entry.path().filename();
    const bool has_weights =
        format != LoadFormat::kDummy && name.extension() == ".safetensors";
    if (name != "config.json" && !has_weights) continue;
    ASSIGN_OR_RETURN(setup[absl::StrCat(flag, " file ", name.string())],
                     Fingerprint(entry.path()));
  }
  return absl::OkStatus();
}

absl::StatusOr<Setup> DescribeSetup(const EngineOptions& options, Shard shard) {
  Setup setup = {{"--device", UsesGpu(options) ? "cuda" : "cpu"},
                 {"--load-format",
                  options.load_format == LoadFormat::kDummy ? "dummy" : "auto"},
                 {"--max-num-seqs", absl::StrCat(options.max_num_seqs)},
                 {"--max-num-batched-tokens",
                  absl::StrCat(options.max_num_batched_tokens)},
                 {"--decode-context-parallel-size",
                  absl::StrCat(options.decode_context_parallel_size)},
                 {"--nnodes", absl::StrCat(options.nnodes)}};
  if (UsesGpu(options)) setup["the GPU"] = GpuKind(GpuOf(options, shard));
  if (options.speculation) {
    setup["the tree budget of --speculation"] =
        absl::StrCat(TreeBudget(*options.speculation));
  }
  if (options.max_model_len) {
    setup["--max-model-len"] = absl::StrCat(*options.max_model_len);
  }
  if (options.kv_cache_tokens) {
    setup["--kv-cache-tokens"] = absl::StrCat(*options.kv_cache_tokens);
  }
  if (options.kv_cache_dtype == KvCacheDtype::kFp8) {
    setup["--kv-cache-dtype"] = "fp8";
  }
  if (options.kv_offloading_size) {
    setup["--kv-offloading-size"] = absl::StrCat(*options.kv_offloading_size);
  }
  if (!options.enable_prefix_caching) {
    setup["--no-enable-prefix-caching"] = "set";
  }
  if (options.share_gpu) setup["--share-gpu"] = "set";
  if (options.disable_custom_all_reduce) {
    setup["--disable-custom-all-reduce"] = "set";
  }
  RETURN_IF_ERROR(
      AddFiles("--model", options.model, options.load_format, setup));
  RETURN_IF_ERROR(AddFiles("--draft-model", options.draft_model,
                           options.load_format, setup));
  return setup;
}

std::string Encode(const Setup& setup) {
  ByteWriter writer;
  for (const auto& [name, value] : setup) {
    writer.Write(name);
    writer.Write(value);
  }
  writer.Write(std::string());
  return writer.Finish();
}

absl::StatusOr<Setup> Decode(std::string_view bytes) {
  ByteReader reader(bytes);
  Setup setup;
  std::string name;
  for (reader.Read(name); !name.empty(); reader.Read(name)) {
    reader.Read(setup[name]);
  }
  RETURN_IF_ERROR(reader.Finish());
  return setup;
}

absl::Status Compare(const Setup& leader, const Setup& follower, int rank) {
  const auto value = [](const Setup& setup, const std::string& name) {
    return setup.contains(name) ? setup.at(name) : "absent";
  };
  for (const Setup* names : {&leader, &follower}) {
    for (const auto& [name, unused] : *names) {
      if (value(leader, name) == value(follower, name)) continue;
      return absl::FailedPreconditionError(
          absl::StrCat(name, " is ", value(follower, name), " on rank ", rank,
                       ", but ", value(leader, name), " on rank 0"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSameSetup(const EngineOptions& options, Rendezvous& ranks) {
  if (ranks.ranks() == 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Setup mine,
                   DescribeSetup(options, {ranks.rank(), ranks.ranks()}));
  ASSIGN_OR_RETURN(const std::vector<std::string> setups,
                   ranks.AllGather(Encode(mine), options.startup_timeout));
  ASSIGN_OR_RETURN(const Setup leader, Decode(setups[0]));
  // Only the leader judges, so that the refusal has one wording.
  for (int rank = 1; ranks.rank() == 0 && rank < ranks.ranks(); ++rank) {
    ASSIGN_OR_RETURN(const Setup follower, Decode(setups[rank]));
    RETURN_IF_ERROR(Compare(leader, follower, rank));
  }
  return AwaitAllRanks(options, ranks);
}

// A shorter context needs no more workspace, and the rank with the least pool
// holds a context at least as long as the shortest. So the result fits on all.
absl::StatusOr<MemoryPlan> AgreeOnMemory(MemoryPlan plan,
                                         const EngineOptions& options,
                                         Rendezvous& ranks) {
  ByteWriter writer;
  writer.Write(plan);
  ASSIGN_OR_RETURN(const std::vector<std::string> plans,
                   ranks.AllGather(writer.Finish(), options.startup_timeout));
  for (const std::string& bytes : plans) {
    ByteReader reader(bytes);
    MemoryPlan other;
    reader.Read(other);
    RETURN_IF_ERROR(reader.Finish());
    plan.max_model_len = std::min(plan.max_model_len, other.max_model_len);
    plan.pages = std::min(plan.pages, other.pages);
    plan.host_pages = std::min(plan.host_pages, other.host_pages);
  }
  return plan;
}

absl::Status AwaitAllRanks(const EngineOptions& options, Rendezvous& ranks) {
  return ranks.AllGather("", options.startup_timeout).status();
}

}  // namespace kdtree
