// kdtree-bench: times kernels and steps on the GPU, for developers.

#include <CLI/CLI.hpp>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "spdlog/spdlog.h"
#include "tests/bench/attention.h"
#include "tests/bench/constrained.h"
#include "tests/bench/drafting.h"
#include "tests/bench/formats.h"
#include "tests/bench/links.h"
#include "tests/bench/load.h"
#include "tests/bench/long_prompts.h"
#include "tests/bench/ops.h"
#include "tests/bench/rank_step.h"
#include "tests/bench/scheduler.h"
#include "tests/bench/serving.h"
#include "tests/bench/shared_noise.h"
#include "tests/bench/speculation.h"
#include "tests/bench/tree_kernels.h"

namespace kdtree {
namespace {

using Benchmark = std::function<Results(Backend&)>;

// Adds a subcommand that, if it is given, becomes `chosen`.
template <typename Options>
std::pair<CLI::App*, Options*> AddBenchmark(
    CLI::App& app, Benchmark& chosen, const char* name, const char* description,
    Results (*run)(Backend&, const Options&)) {
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand(name, description)->fallthrough();
  command->callback([=, &chosen] {
    chosen = [=](Backend& backend) { return run(backend, *options); };
  });
  return {command, options.get()};
}

template <typename T>
void AddSize(CLI::App* command, const char* flag, T& value,
             const char* description, int least, int most) {
  command->add_option(flag, value, description)
      ->delimiter(',')
      ->check(CLI::Range(least, most))
      ->capture_default_str();
}

void AddBenchmarks(CLI::App& app, Benchmark& chosen) {
  constexpr int kContext = 262144;
  const auto [step, s] =
      AddBenchmark(app, chosen, "rank-step",
                   "A decode step of K2.6, as one rank of eight", RankStep);
  AddSize(step, "--streams", s->streams, "Requests in the batch", 1, 1024);
  AddSize(step, "--context", s->context, "Tokens that each has cached", 0,
          kContext);
  AddSize(step, "--budget", s->budget,
          "Tree nodes for each; 0 leaves out the drafter", 0, kMaxTreeBudget);
  AddSize(step, "--layers", s->layers, "Of the model's 61, which need 76 GB",
          12, 61);
  AddSize(step, "--steps", s->steps, "To take the median of", 1, 10000);
  step->add_flag("--fp8", s->fp8, "Hold the weights as K2-Instruct does");

  const auto [moonlight, moon] =
      AddBenchmark(app, chosen, "moonlight",
                   "A decode step of all of Moonlight-16B", MoonlightStep);
  AddSize(moonlight, "--streams", moon->streams, "Requests in the batch", 1,
          1024);
  AddSize(moonlight, "--context", moon->context, "Tokens that each has cached",
          0, 8000);

  const auto [formats, f] =
      AddBenchmark(app, chosen, "formats",
                   "One layer's routed experts, in each format", ExpertFormats);
  AddSize(formats, "--rows", f->rows, "In the batch", 1, 8192);

  const auto [prefill, p] =
      AddBenchmark(app, chosen, "prefill",
                   "A prompt of K2.6, as one rank of eight", Prefill);
  AddSize(prefill, "--tokens", p->tokens, "Prompt lengths", 1, kContext);
  AddSize(prefill, "--chunk", p->chunk, "Tokens in a step", 1, 16384);
  AddSize(prefill, "--layers", p->layers, "Of the model's 61, which need 76 GB",
          2, 61);

  const auto [prompt, lp] =
      AddBenchmark(app, chosen, "long-prompt",
                   "A long prompt beside open streams", LongPrompt);
  AddSize(prompt, "--tokens", lp->tokens, "Of the prompt", 1, kContext - 1);
  AddSize(prompt, "--streams", lp->streams, "That are open meanwhile", 0, 127);
  AddSize(prompt, "--layers", lp->layers, "Of the model's 61", 12, 61);

  const auto [talk, lc] = AddBenchmark(
      app, chosen, "long-conversation",
      "A new turn: cold, cached and from host memory", Conversation);
  AddSize(talk, "--tokens", lc->tokens, "Before the turn", 1, kContext - 16384);
  AddSize(talk, "--turn", lc->turn, "Its tokens", 1, 8192);
  AddSize(talk, "--layers", lc->layers, "Of the model's 61", 12, 61);

  const auto [attention, a] =
      AddBenchmark(app, chosen, "attention",
                   "One layer's attention over the cache", Attention);
  AddSize(attention, "--streams", a->streams, "Requests in the batch", 1, 1024);
  AddSize(attention, "--contexts", a->contexts, "Tokens that each has cached",
          1, kContext);
  AddSize(attention, "--rows", a->rows, "Of each request's tree", 1,
          kBlockSize);
  attention->add_flag("--fp8", a->fp8, "As with --kv-cache-dtype fp8");
  attention
      ->add_flag(
          "--dealt", a->dealt,
          "As with --decode-context-parallel-size 8, less the links' time")
      ->needs(app.get_option("--link"));

  const auto [ops, o] = AddBenchmark(
      app, chosen, "ops", "Each part of a decode step, by itself", DecodeOps);
  AddSize(ops, "--streams", o->streams, "Requests in the batch", 1, 1024);
  AddSize(ops, "--context", o->context, "Tokens that each has cached", 1,
          kContext);
  AddSize(ops, "--layers", o->layers, "Of the model's 61, which need 76 GB", 12,
          61);

  const auto [moe, m] =
      AddBenchmark(app, chosen, "prompt-moe",
                   "One layer's router and experts, for a prompt", PromptMoe);
  AddSize(moe, "--rows", m->rows, "Of the prompt", 1, 16384);

  const auto [tree, t] = AddBenchmark(
      app, chosen, "tree", "Building and accepting trees", TreeKernels);
  AddSize(tree, "--streams", t->streams, "Requests in the batch", 1, 1024);
  AddSize(tree, "--budgets", t->budgets, "Tree nodes for each", 1,
          kMaxTreeBudget);

  const auto [gains, g] =
      AddBenchmark(app, chosen, "speculation",
                   "K2.6 with a scripted drafter, under each --speculation",
                   SpeculationGains);
  AddSize(gains, "--streams", g->streams, "Requests in the batch", 1, 256);
  AddSize(gains, "--context", g->context, "Tokens that each has cached", 0,
          kContext);
  AddSize(gains, "--layers", g->layers, "Of the model's 61, which need 76 GB",
          12, 61);
  AddSize(gains, "--drafts", g->drafts, "For each figure", 1, 1000000);

  const auto [drafting, d] = AddBenchmark(
      app, chosen, "drafting",
      "All of a speculative step but the model's own pass", DraftingTimes);
  AddSize(drafting, "--streams", d->streams, "Requests in the batch", 1, 256);
  AddSize(drafting, "--context", d->context, "Tokens that each has cached", 0,
          kContext);
  drafting->add_flag("--fp8", d->fp8, "As with --kv-cache-dtype fp8");

  const auto [noise, w] =
      AddBenchmark(app, chosen, "shared-noise",
                   "Tokens per pass at temperature 1, with and without it",
                   SharedNoiseGains);
  AddSize(noise, "--tokens", w->tokens, "Of each answer", 2, 2048);
  AddSize(noise, "--seeds", w->seeds, "For each prompt", 1, 1000);
  noise
      ->add_option("--example", w->example,
                   "Folder with target/, draft/ and prompts.jsonl")
      ->capture_default_str();

  const auto [serving, v] =
      AddBenchmark(app, chosen, "serving",
                   "Streams through gRPC, against the bare step", Serving);
  AddSize(serving, "--streams", v->streams, "Requests in the batch", 1, 1024);
  AddSize(serving, "--context", v->context, "Tokens that each has cached", 0,
          kContext / 2);
  AddSize(serving, "--layers", v->layers, "Of the model's 61, which need 76 GB",
          2, 61);
  serving->add_option("--tokenizer", v->tokenizer, "Checkpoint folder")
      ->capture_default_str();

  const auto [sample, draw] =
      AddBenchmark(app, chosen, "sample", "Choosing tokens", SamplingTimes);
  AddSize(sample, "--rows", draw->rows, "Of the tree", 1, 256);

  const auto [load, l] = AddBenchmark(
      app, chosen, "load", "Loading a checkpoint, against a plain copy", Load);
  AddSize(load, "--layers", l->layers,
          "The first takes 5.7 GB, each other 9.8 GB", 1, 61);
  load->add_option("--dir", l->dir, "Where to write the checkpoint")
      ->check(CLI::ExistingDirectory)
      ->capture_default_str();
  load->add_flag("--cold", l->cold,
                 "Drop it from the page cache before each run");

  const auto [plan, n] = AddBenchmark(
      app, chosen, "load-plan",
      "Planning the load of K2.6's 208,550 tensors; needs no GPU", LoadPlan);
  AddSize(plan, "--layers", n->layers, "Of the model's 61", 1, 61);

  const auto [held, c] = AddBenchmark(
      app, chosen, "constrained",
      "A step of K2.6 with and without a JSON Schema", ConstrainedStep);
  AddSize(held, "--streams", c->streams, "Requests in the batch", 1, 256);
  AddSize(held, "--budget", c->budget, "Tree nodes for each", 0,
          kMaxTreeBudget);
  AddSize(held, "--layers", c->layers, "Of the model's 61, which need 76 GB",
          12, 61);
  held->add_option("--tokenizer", c->tokenizer, "Checkpoint folder")
      ->capture_default_str();

  const auto [masks, mask] = AddBenchmark(
      app, chosen, "masks",
      "Compiling a JSON Schema, and a token's mask; needs no GPU", MaskTimes);
  masks->add_option("--tokenizer", mask->tokenizer, "Checkpoint folder")
      ->capture_default_str();

  const auto [host, h] =
      AddBenchmark(app, chosen, "scheduler",
                   "The host's share of a step; needs no GPU", SchedulerTimes);
  AddSize(host, "--streams", h->streams, "Requests in the batch", 1, 4096);
  AddSize(host, "--cached-tokens", h->cached_tokens, "That they share out", 0,
          1 << 24);
  AddSize(host, "--prompt-tokens", h->prompt_tokens,
          "To tokenise and find in the cache", 1, kContext - 1024);
  host->add_option("--tokenizer", h->tokenizer, "Checkpoint folder")
      ->capture_default_str();
  host->add_option(
          "--text", h->text,
          "Folders of text files for the prompts. Default: the sources")
      ->check(CLI::ExistingDirectory);
}

absl::Status Run(const Benchmark& benchmark, bool on_gpu, CudaOptions options,
                 const std::string& link, const std::string& json_path) {
  if (!link.empty()) options.simulated_link = kLinks.at(link);
  ASSIGN_OR_RETURN(const auto backend,
                   on_gpu ? MakeCudaBackend(options) : MakeCpuBackend());
  ASSIGN_OR_RETURN(const auto results, benchmark(*backend));
  std::cout << backend->name() << (link.empty() ? "" : ", simulated link: ")
            << link << '\n';
  for (const auto& [name, value] : results.front())
    std::cout << absl::StrFormat("%*s", name.size() + 4, name);
  nlohmann::ordered_json json = {{"device", backend->name()}};
  if (!link.empty()) json["simulated_link"] = link;
  for (const Figures& figures : results) {
    std::cout << '\n';
    auto& entry = json["results"].emplace_back();
    for (const auto& [name, value] : figures) {
      std::cout << absl::StrFormat(" %*.*g", name.size() + 3,
                                   value < 1e4 ? 4 : 7, value);
      entry[name] = value;
    }
  }
  std::cout << '\n';
  if (json_path.empty() || std::ofstream(json_path)
                               << json.dump(2) << std::endl)
    return absl::OkStatus();
  return absl::UnavailableError("cannot write " + json_path);
}

}  // namespace
}  // namespace kdtree

// CLI11 throws outside parse() only if the flags above are declared wrongly.
// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  CLI::App app("Times kdtree's kernels and steps on the GPU.");
  std::string json_path;
  app.add_option("--json", json_path, "Also write the figures to this file");
  std::string link;
  app.add_option("--link", link,
                 "Run the all-reduce of eight ranks on local memory, then wait "
                 "as long as this link would take")
      ->check(CLI::IsMember(kdtree::kLinks));
  kdtree::CudaOptions options;
  app.add_flag("!--no-read-ahead", options.read_ahead,
               "Have dense products wait for their input before they read any "
               "weight, to see how much of a link's wait that hides");
  kdtree::Benchmark benchmark;
  kdtree::AddBenchmarks(app, benchmark);
  app.require_subcommand(1);
  CLI11_PARSE(app, argc, argv);

  spdlog::set_level(spdlog::level::warn);
  const bool on_gpu = !app.got_subcommand("scheduler") &&
                      !app.got_subcommand("load-plan") &&
                      !app.got_subcommand("masks");
  const absl::Status status =
      kdtree::Run(benchmark, on_gpu, options, link, json_path);
  if (!status.ok()) std::cerr << "kdtree-bench: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
