#include "engine/start/start.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/checkpoint/config.h"
#include "engine/grammar/compiler.h"
#include "engine/schedule/pages.h"
#include "engine/schedule/scheduler.h"
#include "engine/schedule/warm_up.h"
#include "engine/start/agreement.h"
#include "engine/start/draft_variants.h"
#include "engine/start/memory_plan.h"
#include "engine/start/model_files.h"
#include "engine/start/placement.h"
#include "engine/start/sizing.h"
#include "engine/step/group.h"
#include "kernels/check/run.h"
#include "kernels/cpu/backend.h"

namespace kdtree {
namespace {

// A rank that is ready for its first step.
struct LoadedRank {
  std::unique_ptr<Rank> rank;
  // Only the leader has use for the rest.
  Scheduler::Config config;
  std::optional<DraftConfig> draft;
  std::vector<DraftVariant> variants;
};

void LogPlan(const MemoryPlan& plan, const EngineOptions& options,
             const Backend& backend, const RankSpec& spec) {
  const Shard shard = spec.shard;
  spdlog::info("memory plan for {}{}: {}",
               shard.ranks > 1 ? absl::StrCat("rank ", shard.rank, " on ") : "",
               backend.name(), Describe(plan));
  if (shard.rank == 0 && plan.host_pages > 0) {
    const size_t bytes = plan.memory.host_page * plan.host_pages * shard.ranks;
    spdlog::info(
        "the prefix cache keeps {} tokens in {:.2f} GiB of host memory",
        plan.host_pages * kPageTokens, static_cast<double>(bytes) / (1 << 30));
  }
  const int model_context = spec.target.max_position_embeddings;
  if (shard.rank == 0 && !options.max_model_len &&
      plan.max_model_len < model_context) {
    spdlog::warn(
        "the context is {} tokens, what the KV cache holds; the model allows "
        "{}",
        plan.max_model_len, model_context);
  }
}

absl::StatusOr<LoadedRank> LoadRank(Backend& backend,
                                    const EngineOptions& options, Shard shard,
                                    Peers& peers) {
  const auto barrier = [&] { return AwaitAllRanks(options, peers); };
  ASSIGN_OR_RETURN(const Speculation speculation, ChooseSpeculation(options));
  ASSIGN_OR_RETURN(ModelFiles files, OpenModel(options));
  ASSIGN_OR_RETURN(RankSpec spec,
                   ChooseSpec(options, files.target, files.draft, shard));
  ASSIGN_OR_RETURN(
      std::vector<DraftVariant> variants,
      ListVariants(options, files.draft ? &*files.draft : nullptr));
  // With random weights no variant is better than another.
  if (!files.draft_weights) variants.resize(1);
  if (files.draft && !spec.draft) {
    spdlog::info("speculation is off, so the drafter is not loaded");
    files.draft_weights.reset();
  }

  // Ranks that share a device measure it after all have opened it, and before
  // any has taken its part.
  RETURN_IF_ERROR(barrier());
  ASSIGN_OR_RETURN(MemoryPlan plan,
                   FitToDevice(options, backend, spec,
                               RanksPerDevice(options, peers.ranks())));
  const bool on_gpu = IsGpu(backend);
  ASSIGN_OR_RETURN(plan.host_pages,
                   PlanHostPages(options, plan,
                                 {.free = MakeCpuBackend()->memory().free,
                                  .on_gpu = on_gpu,
                                  .ranks = shard.ranks}));
  ASSIGN_OR_RETURN(plan, AgreeOnMemory(plan, options, peers));
  LogPlan(plan, options, backend, spec);
  spec.limits.pages_per_slot = PagesFor(plan.max_model_len);

  const WeightSource source{
      .target = files.target_weights ? &*files.target_weights : nullptr,
      .draft = files.draft_weights ? &*files.draft_weights : nullptr,
      .keep_pace = barrier};
  ASSIGN_OR_RETURN(std::unique_ptr<Rank> rank,
                   Rank::Load(backend, spec, source, plan.pages, barrier));
  if (plan.host_pages > 0) {
    RETURN_IF_ERROR(rank->AddHostTier(plan.host_pages));
    RETURN_IF_ERROR(barrier());
  }

  Scheduler::Config config{
      .info = {.vocab_size = files.target.vocab_size,
               .max_model_len = plan.max_model_len,
               .max_num_seqs = spec.limits.slots,
               .kv_cache_tokens = int64_t{plan.pages} * kPageTokens,
               .device = backend.name(),
               .ranks = shard.ranks,
               .speculation = speculation,
               .default_sampling = files.target.default_sampling,
               .chat_format = files.chat_format,
               .step_timeout = StepTimeout(options)},
      .limits = spec.limits,
      .tokenizer = files.tokenizer,
      .end_tokens = EndTokens(files),
      .cache = {.share_prefixes = options.enable_prefix_caching,
                .host_pages = plan.host_pages},
      .prices = PrefillCost::Guess(files.target, shard.ranks, on_gpu)};
  if (files.tokenizer) {
    config.grammars = std::make_shared<GrammarCompiler>(
        *files.tokenizer, files.target.vocab_size);
  }
  return LoadedRank{std::move(rank), std::move(config), spec.draft,
                    std::move(variants)};
}

absl::StatusOr<SpeculationSetup> SetUpSpeculation(StepRunner& runner,
                                                  const LoadedRank& loaded) {
  SpeculationSetup setup;
  if (!loaded.draft) return setup;
  const Scheduler::Config& config = loaded.config;
  const IdleRunner idle = {
      .runner = runner,
      .limits = config.limits,
      .pages = static_cast<int>(config.info.kv_cache_tokens / kPageTokens),
      .vocab_size = config.info.vocab_size};
  ASSIGN_OR_RETURN(
      setup.variant,
      ChooseVariant(idle, loaded.variants, *loaded.draft,
                    config.tokenizer ? &*config.tokenizer : nullptr));
  if (config.info.speculation.kind != Speculation::Kind::kAuto) return setup;
  ASSIGN_OR_RETURN(const CostTable table, MeasureCosts(idle));
  spdlog::info(
      "a step of one stream takes {:.2f} ms; drafting adds {:.2f} ms, and a "
      "tree of 8 rows {:.2f} ms",
      1e3 * table.plain(1), 1e3 * table.draft(1),
      1e3 * (table.verify(8) - table.verify(1)));
  setup.costs.emplace(table);
  return setup;
}

// nvcc has miscompiled for GPUs that we cannot test on.
absl::Status CheckGpu(const EngineOptions& options, Shard shard) {
  const bool first_on_gpu =
      shard.rank % RanksPerDevice(options, shard.ranks) == 0;
  if (!UsesGpu(options) || !first_on_gpu) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto backend, MakeLoneBackend(options, shard));
  const auto start = std::chrono::steady_clock::now();
  RETURN_IF_ERROR(check::QuickCheck(*backend));
  const std::chrono::duration<double> took =
      std::chrono::steady_clock::now() - start;
  spdlog::info("the kernels passed their quick check in {:.2f} s",
               took.count());
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Backend>> Join(const EngineOptions& options,
                                              Peers& peers) {
  if (absl::Status same = CheckSameSetup(options, peers); !same.ok()) {
    return peers.End(std::move(same));
  }
  if (absl::Status sound = CheckGpu(options, peers.shard()); !sound.ok()) {
    return peers.Fail(sound);
  }
  auto backend = MakeBackend(options, peers);
  if (!backend.ok()) return peers.Fail(backend.status());
  return backend;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> StartEngineOn(
    std::unique_ptr<Backend> backend, const EngineOptions& options, Shard shard,
    Rank::DraftHook draft_hook, std::shared_ptr<Peers> peers,
    const WrapRunner& wrap) {
  if (!peers) peers = std::make_shared<Peers>(Shard{});
  auto loaded = LoadRank(*backend, options, shard, *peers);
  if (!loaded.ok()) return peers->Fail(loaded.status());
  Rank& rank = *loaded->rank;
  rank.set_draft_hook(std::move(draft_hook));
  std::unique_ptr<StepRunner> group = std::make_unique<RankGroup>(
      std::move(peers), std::move(backend), std::move(loaded->rank),
      StepTimeout(options));
  if (wrap) {
    ASSIGN_OR_RETURN(group, wrap(rank, std::move(group)));
  }
  ASSIGN_OR_RETURN(loaded->config.speculation,
                   SetUpSpeculation(*group, *loaded));
  return std::make_unique<Scheduler>(std::move(loaded->config),
                                     std::move(group));
}

absl::Status FollowOn(Backend& backend, EngineOptions options, Peers& peers) {
  options.skip_tokenizer_init = true;  // Text is the leader's business.
  const auto loaded = LoadRank(backend, options, peers.shard(), peers);
  if (!loaded.ok()) return peers.Fail(loaded.status());
  return ServeSteps(*loaded->rank, peers);
}

absl::StatusOr<std::unique_ptr<Engine>> Lead(
    const EngineOptions& options, const std::shared_ptr<Peers>& peers) {
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, Join(options, *peers));
  return StartEngineOn(std::move(backend), options, peers->shard(), nullptr,
                       peers);
}

absl::Status Follow(const EngineOptions& options, Peers& peers) {
  ASSIGN_OR_RETURN(const auto backend, Join(options, peers));
  return FollowOn(*backend, options, peers);
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Start(
    const EngineOptions& options) {
  ASSIGN_OR_RETURN(const int ranks, ChooseRanks(options));
  if (ranks > 1 && (UsesGpu(options) || options.nnodes > 1)) {
    return absl::InvalidArgumentError(
        "only the CPU ranks of one machine can be threads of one process");
  }
  const auto follow = [options](Peers& peers) {
    Follow(options, peers).IgnoreError();  // The leader hears of it.
  };
  return Lead(options, StartThreadRanks(ranks, follow));
}

}  // namespace kdtree
