#include "server/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <limits>
#include <map>
#include <sstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/api_key_source.h"
#include "base/file.h"
#include "server/speculation_name.h"

namespace kdtree {
namespace {

// CLI11's format, but with a byte-order mark allowed and unknown keys refused.
class ConfigFile : public CLI::ConfigTOML {
 public:
  explicit ConfigFile(const CLI::App& app) : app_(app) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    std::string text(std::istreambuf_iterator<char>(file), {});
    // Or a comment would hide the rest of a file whose lines end in CR alone.
    std::ranges::replace(text, '\r', '\n');
    std::istringstream rest(
        std::string(absl::StripPrefix(text, kByteOrderMark)));
    std::vector<CLI::ConfigItem> items = CLI::ConfigTOML::from_config(rest);
    for (const CLI::ConfigItem& item : items) {
      if (app_.get_option_no_throw("--" + item.fullname()) != nullptr) continue;
      throw CLI::ValidationError(
          "--config", absl::StrCat("no flag is named '", item.fullname(),
                                   "'; lines look like: max-num-seqs = 64"));
    }
    return items;
  }

 private:
  const CLI::App& app_;
};

template <typename T>
CLI::Validator AtLeast(T least) {
  return CLI::Range(least, std::numeric_limits<T>::max()).description("");
}

CLI::Validator IsPort() { return CLI::Range(0, 65535).description(""); }

template <typename Choice, typename Enum = Choice>
CLI::Option* AddChoice(CLI::App& app, const std::string& flag, Choice& choice,
                       const std::map<std::string, Enum>& names,
                       const std::string& help) {
  const auto set = [&choice, names](const std::string& name) {
    choice = names.at(name);
  };
  return app.add_option_function<std::string>(flag, set, help)
      ->check(CLI::IsMember(names));
}

// Unlike CLI::Range, this refuses NaN and can leave an end out. `range` says in
// words what `fits`.
template <typename Real>
CLI::Option* AddReal(CLI::App& app, const std::string& flag, Real& real,
                     bool (*fits)(double), const char* range,
                     const std::string& help) {
  const auto set = [=, &real](double value) {
    real = value;
    if (fits(value)) return;
    throw CLI::ValidationError(
        flag, absl::StrCat("must be ", range, ", not ", value));
  };
  return app.add_option_function<double>(flag, set, help);
}

template <typename Seconds>
CLI::Option* AddTimeout(CLI::App& app, const std::string& flag,
                        Seconds& timeout, const std::string& help) {
  const auto set = [&timeout](int seconds) {
    timeout = std::chrono::seconds(seconds);
  };
  return app.add_option_function<int>(flag, set, help)
      ->check(CLI::Range(1, 1'000'000).description(""));
}

void AddDryRunFlags(CLI::App& app, ServerOptions& options) {
  app.add_flag("--dry-run", options.dry_run,
               "Print the formats and the memory plan from the configs alone, "
               "with no GPU or weights, and exit")
      ->excludes("--self-check");
  AddReal(
      app, "--gpu-memory", options.gpu_memory,
      [](double gib) { return gib >= 1 && gib <= 4096; }, "from 1 to 4096 GiB",
      "GiB on each GPU of the dry run")
      ->default_str(absl::StrCat(options.gpu_memory))
      ->needs("--dry-run");
}

void AddModelFlags(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Model");
  app.add_option("--model", engine.model,
                 "Checkpoint folder, or its name in the local Hugging Face "
                 "cache. Required to serve")
      ->type_name("DIR|NAME");
  app.add_option("--draft-model", engine.draft_model,
                 "DFlash drafter, likewise")
      ->type_name("DIR|NAME");
  app.add_option_function<std::string>(
         "--speculation",
         [&engine](const std::string& name) {
           engine.speculation = ParseSpeculation(name);
           if (engine.speculation) return;
           throw CLI::ValidationError(
               "--speculation",
               absl::StrCat(
                   "must be auto, off, chain or tree:N with N from 1 to ",
                   kMaxTreeBudget, ", not ", name));
         },
         "Default: auto with a drafter, else off")
      ->type_name("auto|off|chain|tree:N");
  app.add_option("--draft-rope-amplitude", engine.draft_rope_amplitude,
                 "Of the drafter's cos and sin. Default: the most accepted");
  AddChoice(app, "--draft-sliding-mask", engine.draft_sliding_mask,
            {{"bidirectional", SlidingMask::kBidirectional},
             {"causal", SlidingMask::kCausal}},
            "Within a block of the drafter's. Default: the most accepted");
  app.add_flag("--skip-tokenizer-init", engine.skip_tokenizer_init,
               "Load no tokenizer, and serve token ids only");
  AddChoice(app, "--chat-format", engine.chat_format, ChatFormatsByName(),
            "Default: that of the checkpoint's chat template")
      ->excludes("--skip-tokenizer-init");
  AddChoice(app, "--load-format", engine.load_format,
            {{"auto", LoadFormat::kAuto}, {"dummy", LoadFormat::kDummy}},
            "dummy makes random weights from the config alone");
  AddChoice(app, "--device", engine.device,
            {{"auto", DeviceKind::kAuto},
             {"cuda", DeviceKind::kCuda},
             {"cpu", DeviceKind::kCpu}},
            "auto takes the GPU if there is one");
}

void AddCapacityFlags(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Capacity");
  app.add_option("--max-model-len", engine.max_model_len,
                 "Most tokens in a prompt and its answer. Default: all that "
                 "the model and memory allow")
      ->check(AtLeast(2));
  app.add_option("--max-num-seqs", engine.max_num_seqs,
                 "Most requests that run at once")
      ->capture_default_str()
      ->check(AtLeast(1));
  app.add_option("--max-num-batched-tokens", engine.max_num_batched_tokens,
                 "Most prompt tokens in one step")
      ->capture_default_str()
      ->check(AtLeast(1));
  AddReal(
      app, "--gpu-memory-utilization", engine.gpu_memory_utilization,
      [](double share) { return share > 0 && share <= 1; },
      "above 0 and at most 1", "Share of the GPU's memory to use")
      ->default_str(absl::StrCat(engine.gpu_memory_utilization));
  app.add_option("--kv-cache-tokens", engine.kv_cache_tokens,
                 "Size of the KV cache. Default: the memory that is left")
      ->check(AtLeast(int64_t{1}));
  AddChoice(app, "--kv-cache-dtype", engine.kv_cache_dtype,
            {{"auto", KvCacheDtype::kAuto}, {"fp8", KvCacheDtype::kFp8}},
            "fp8 holds nearly twice the tokens, less exactly. auto is BF16 on "
            "a GPU");
  app.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching",
               engine.enable_prefix_caching,
               "Reuse the KV of earlier prompts and answers. Default: on");
  AddReal(
      app, "--kv-offloading-size", engine.kv_offloading_size,
      [](double gib) { return gib >= 0; }, "at least 0",
      "GiB of host memory for the prefix cache, over all ranks; 0 for none. "
      "Default: up to a quarter of what is free");
}

void AddRankFlags(CLI::App& app, EngineOptions& engine, RankOptions& ranks) {
  app.option_defaults()->group("Ranks");
  app.add_option("--tensor-parallel-size", engine.tensor_parallel_size,
                 "1, 2, 4, 8 or 16. Default: the most that the model and the "
                 "GPUs allow; on the CPU, one for each machine");
  app.add_option(
         "--decode-context-parallel-size", engine.decode_context_parallel_size,
         "1, or the tensor-parallel size: deals the latent cache out over "
         "the ranks, for more tokens and slower steps. Default: 1")
      ->check(AtLeast(1));
  app.add_flag("--disable-custom-all-reduce", engine.disable_custom_all_reduce,
               "Leave every sum over GPUs to NCCL");
  app.add_flag("--disable-kernel-overlap", engine.disable_kernel_overlap,
               "Start each kernel only when the one before has ended");
  AddTimeout(app, "--step-timeout", engine.step_timeout,
             "Seconds after which a step counts as stuck. Default: 60, or 3600 "
             "on the CPU");
  AddTimeout(
      app, "--startup-timeout", engine.startup_timeout,
      "Seconds that a rank waits for the others at each stage of the start")
      ->default_str(absl::StrCat(engine.startup_timeout.count()));
  app.add_option("--nnodes", engine.nnodes, "Machines that share the model")
      ->capture_default_str()
      ->check(CLI::IsMember({1, 2, 4, 8, 16}));
  app.add_option("--node-rank", ranks.node_rank,
                 "Which of them this is; 0 serves the clients")
      ->capture_default_str()
      ->check(AtLeast(0));
  app.add_option("--master-addr", ranks.master_addr,
                 "Address where machine 0 listens for the others")
      ->capture_default_str();
  app.add_option("--master-port", ranks.master_port, "Its port")
      ->capture_default_str()
      ->check(IsPort());
  app.add_option("--rank-secret-file", ranks.secret_file,
                 "File with a secret that all the machines share")
      ->check(CLI::ExistingFile);
  app.add_flag("--share-gpu", engine.share_gpu,
               "For tests: put all of a machine's ranks on its first GPU");
  app.add_flag("--process-per-rank", ranks.process_per_rank,
               "For tests: run CPU ranks as processes, like GPU ranks");
  app.add_option_function<std::vector<int>>(
         Assignment::kFlag,
         [&ranks](const std::vector<int>& given) {
           ranks.assignment = {given[0], given[1], given[2], given[3]};
         })
      ->expected(4)
      ->delimiter(',')
      ->group("");
}

void AddServingFlags(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Serving");
  app.add_option("--served-model-name", options.served_model_name,
                 "The name clients see. Default: the value of --model");
  app.add_option("--host", options.grpc.host, "Address to listen on")
      ->capture_default_str();
  app.add_option("--grpc-port", options.grpc.port,
                 "0 picks a free port, which the log names")
      ->capture_default_str()
      ->check(IsPort());
  app.add_option("--http-port,--port", options.openai.http.port,
                 "The same, for the OpenAI API")
      ->capture_default_str()
      ->check(IsPort());
  app.add_option("--allowed-host", options.openai.http.allowed_hosts,
                 "A name that HTTP clients may call this server by; may be "
                 "repeated. Default: on loopback, only localhost")
      ->type_name("NAME");
  app.add_flag("--replace-images", options.openai.replace_images,
               "Put a note in place of each image in a chat, instead of "
               "refusing the request");
  app.add_option_function<int>(
         "--shutdown-timeout",
         [&options](int seconds) {
           options.shutdown_timeout = std::chrono::seconds(seconds);
         },
         "Seconds that open requests get to finish after SIGTERM")
      ->default_str(absl::StrCat(options.shutdown_timeout.count()))
      ->check(AtLeast(0));
}

void AddLogFlags(CLI::App& app, LogOptions& log) {
  app.option_defaults()->group("Log");
  AddChoice(app, "--log-format", log.format,
            {{"text", LogFormat::kText}, {"json", LogFormat::kJson}},
            "json writes one object to a line");
  app.add_flag("!--disable-log-requests", log.requests,
               "Write no line for each request");
}

void AddAccessFlags(CLI::App& app, AccessFlags& flags) {
  app.option_defaults()->group("Access");
  app.add_option_function<std::string>(
         "--api-key-file",
         [&flags](const std::string& path) { flags.key_file = path; },
         absl::StrCat("Keys that clients must send, one to a line. Default: "
                      "those in $",
                      kApiKeyVariable, ", if it is set"))
      ->type_name("FILE");
  app.add_flag("--allow-unauthenticated", flags.allow_unauthenticated,
               "Listen beyond loopback even with no API key");
  const auto add_file = [&](const char* flag, std::string& path,
                            const char* help) {
    return app.add_option(flag, path, help)->check(CLI::ExistingFile);
  };
  CLI::Option* certificates = add_file(
      "--ssl-certfile", flags.tls.certificates,
      "Serve both protocols over TLS, with this certificate chain in PEM");
  certificates->needs(
      add_file("--ssl-keyfile", flags.tls.key, "Its private key")
          ->needs(certificates));
  add_file(
      "--ssl-ca-certs", flags.tls.authorities,
      "Serve only clients with a certificate from one of these authorities")
      ->needs(certificates);
  // vLLM has this flag. The error for an unknown one would quote the key.
  app.add_option_function<std::string>(
         "--api-key",
         [](const std::string& /*key*/) {
           throw CLI::ValidationError(
               "--api-key",
               absl::StrCat("other users can read a command line; use "
                            "--api-key-file or ",
                            kApiKeyVariable));
         })
      ->expected(1, -1)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
      ->group("");
}

}  // namespace

std::variant<ServerOptions, int> ParseFlags(int argc, const char* const* argv) {
  ServerOptions options;
  CLI::App app("Serves a Kimi K2 checkpoint over gRPC and the OpenAI API.",
               "kdtree-server");
  app.set_version_flag("--version", "kdtree-server " KDTREE_VERSION);
  app.set_config("--config", "",
                 "File of `flag = value` lines; the command line wins")
      ->type_name("FILE");
  app.config_formatter(std::make_shared<ConfigFile>(app));
  app.add_flag("--self-check", options.self_check,
               "Check the GPUs against the CPU, print a report and exit");
  AddDryRunFlags(app, options);
  AddModelFlags(app, options.engine);
  AddCapacityFlags(app, options.engine);
  AddRankFlags(app, options.engine, options.ranks);
  AddServingFlags(app, options);
  AccessFlags access;
  AddAccessFlags(app, access);
  AddLogFlags(app, options.log);
  try {
    app.parse(argc, argv);
    const auto given = [&](const char* flag) { return app.count(flag) > 0; };
    const absl::Status sound = CompleteOptions(access, given, options);
    if (!sound.ok()) throw CLI::ValidationError(std::string(sound.message()));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kExitStopped : kExitBadSetup;
  }
  options.ranks.command_line.assign(argv, argv + argc);
  return options;
}

}  // namespace kdtree
