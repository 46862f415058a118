#include "engine/start.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/agreement.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/config.h"
#include "engine/draft_variants.h"
#include "engine/grammar/compiler.h"
#include "engine/placement.h"
#include "engine/schedule/budget.h"
#include "engine/schedule/pages.h"
#include "engine/schedule/scheduler.h"
#include "engine/schedule/warm_up.h"
#include "engine/step/group.h"
#include "engine/text/chat_template.h"
#include "engine/text/tokenizer.h"
#include "kernels/check/run.h"
#include "kernels/cpu/backend.h"

namespace kdtree {
namespace {

// Far above real use. They keep a step's sizes within 32 bits.
constexpr int kMaxNumSeqs = 4096;
constexpr int kMaxNumBatchedTokens = 1 << 15;

// The folders' contents, checked, with no weight read yet.
struct ModelFiles {
  TargetConfig target;
  std::optional<DraftConfig> draft;
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatFormat> chat_format;
  std::optional<Checkpoint> target_weights;
  std::optional<Checkpoint> draft_weights;
};

// A rank that is ready for its first step.
struct LoadedRank {
  std::unique_ptr<Rank> rank;
  // Only the leader has use for the rest.
  Scheduler::Config config;
  std::optional<DraftConfig> draft;
  std::vector<DraftVariant> variants;
};

absl::Status CheckAtMost(const char* flag, int value, int limit) {
  if (value <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(flag, " is ", value, ", but the limit is ", limit));
}

absl::StatusOr<Speculation> ChooseSpeculation(const EngineOptions& options) {
  if (!options.draft_model.empty()) {
    return options.speculation.value_or(
        Speculation{.kind = Speculation::Kind::kAuto});
  }
  if (options.speculation && TreeBudget(*options.speculation) > 0) {
    return absl::InvalidArgumentError(
        "--speculation needs a drafter: pass --draft-model");
  }
  return Speculation{};
}

absl::StatusOr<StepLimits> ChooseLimits(const EngineOptions& options,
                                        Speculation speculation) {
  RETURN_IF_ERROR(
      CheckAtMost("--max-num-seqs", options.max_num_seqs, kMaxNumSeqs));
  RETURN_IF_ERROR(CheckAtMost("--max-num-batched-tokens",
                              options.max_num_batched_tokens,
                              kMaxNumBatchedTokens));
  return StepLimits{.slots = options.max_num_seqs,
                    .tree_budget = TreeBudget(speculation),
                    .tree_rows = TreeRows(speculation, options.max_num_seqs),
                    .chunk_tokens = options.max_num_batched_tokens};
}

absl::StatusOr<Tokenizer> LoadTokenizer(const std::filesystem::path& dir,
                                        int vocab_size) {
  absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Load(dir);
  if (tokenizer.ok() && tokenizer->size() > vocab_size) {
    tokenizer = absl::InvalidArgumentError(
        absl::StrCat(dir.string(), ": the tokenizer has ", tokenizer->size(),
                     " tokens, but the model's vocab_size is ", vocab_size));
  }
  if (tokenizer.ok()) return tokenizer;
  return absl::Status(
      tokenizer.status().code(),
      absl::StrCat(tokenizer.status().message(),
                   "; to serve token ids only, pass --skip-tokenizer-init"));
}

absl::StatusOr<std::optional<ChatFormat>> ChooseChatFormat(
    const EngineOptions& options, const Tokenizer& tokenizer) {
  std::optional<ChatFormat> format = options.chat_format;
  if (!format) {
    ASSIGN_OR_RETURN(format, DetectChatFormat(options.model));
  }
  if (!format) {
    spdlog::warn(
        "the checkpoint's chat template is missing or unknown, so chats will "
        "be refused; to serve them, name its format with --chat-format");
  } else if (const absl::Status fits = CheckChatMarkers(*format, tokenizer);
             !fits.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the chat format ", ChatFormatName(*format),
                     " does not fit (--chat-format): ", fits.message()));
  }
  return format;
}

absl::StatusOr<ModelFiles> OpenModel(const EngineOptions& options) {
  ModelFiles files;
  ASSIGN_OR_RETURN(files.target, LoadTargetConfig(options.model));
  if (!options.draft_model.empty()) {
    ASSIGN_OR_RETURN(files.draft,
                     LoadDraftConfig(options.draft_model, files.target));
  }
  if (!options.skip_tokenizer_init) {
    ASSIGN_OR_RETURN(files.tokenizer,
                     LoadTokenizer(options.model, files.target.vocab_size));
    ASSIGN_OR_RETURN(files.chat_format,
                     ChooseChatFormat(options, *files.tokenizer));
  }
  if (options.load_format == LoadFormat::kDummy) return files;
  ASSIGN_OR_RETURN(files.target_weights, Checkpoint::Open(options.model));
  files.target.quantization.Survey(*files.target_weights,
                                   files.target.tensor_prefix);
  if (files.draft) {
    ASSIGN_OR_RETURN(files.draft_weights,
                     Checkpoint::Open(options.draft_model));
  }
  return files;
}

// Configs and the tokenizer disagree on what ends a turn, so all of them count.
std::vector<int32_t> EndTokens(const ModelFiles& files) {
  std::vector<int32_t> tokens;
  if (files.tokenizer) tokens = files.tokenizer->end_tokens();
  const std::vector<int32_t>& configured = files.target.eos_token_ids;
  tokens.insert(tokens.end(), configured.begin(), configured.end());
  return tokens;
}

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
  const bool on_gpu = backend.name() != "cpu";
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

absl::StatusOr<RankSpec> ChooseSpec(const EngineOptions& options,
                                    const TargetConfig& target,
                                    const std::optional<DraftConfig>& draft,
                                    Shard shard) {
  ASSIGN_OR_RETURN(const Speculation speculation, ChooseSpeculation(options));
  ASSIGN_OR_RETURN(const StepLimits limits, ChooseLimits(options, speculation));
  return RankSpec{.target = target,
                  .draft = limits.tree_budget > 0 ? draft : std::nullopt,
                  .shard = shard,
                  .limits = limits,
                  .kv_format = options.kv_cache_dtype == KvCacheDtype::kFp8
                                   ? KvFormat::kFp8
                                   : KvFormat::kReal,
                  .deals_kv = options.decode_context_parallel_size > 1};
}

absl::StatusOr<MemoryPlan> FitToDevice(const EngineOptions& options,
                                       const Backend& backend, RankSpec spec,
                                       int ranks_per_device) {
  const MemoryInfo whole = backend.memory();
  const auto measure = [&](int pages_per_slot) {
    spec.limits.pages_per_slot = pages_per_slot;
    return Rank::Measure(backend, spec);
  };
  return PlanMemory(
      options, {.device = {.free = whole.free / ranks_per_device,
                           .total = whole.total / ranks_per_device},
                .on_gpu = backend.name() != "cpu",
                .max_position_embeddings = spec.target.max_position_embeddings,
                .measure = measure});
}

absl::StatusOr<std::unique_ptr<Engine>> StartEngineOn(
    std::unique_ptr<Backend> backend, const EngineOptions& options, Shard shard,
    Rank::DraftHook draft_hook, std::shared_ptr<Peers> peers) {
  if (!peers) peers = std::make_shared<Peers>(Shard{});
  auto loaded = LoadRank(*backend, options, shard, *peers);
  if (!loaded.ok()) return peers->Fail(loaded.status());
  loaded->rank->set_draft_hook(std::move(draft_hook));
  auto group = std::make_unique<RankGroup>(std::move(peers), std::move(backend),
                                           std::move(loaded->rank),
                                           StepTimeout(options));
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
