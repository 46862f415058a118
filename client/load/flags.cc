#include "client/load/flags.h"

#include <CLI/CLI.hpp>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace kdtree::load {
namespace {

constexpr int kMaxTokens = 10'000'000;

// CLI::Range would let NaN through.
CLI::Validator Between(double least, double most) {
  return {[=](const std::string& text) {
            double value = 0;
            return absl::SimpleAtod(text, &value) && value >= least &&
                           value <= most
                       ? ""
                       : absl::StrCat("must be from ", least, " to ", most,
                                      ", not ", text);
          },
          ""};
}

void AddServerFlags(CLI::App& command, EndpointOptions& options) {
  CLI::Option* url =
      command
          .add_option("--url", options.url,
                      "Use the OpenAI API at this address instead of gRPC")
          ->type_name("URL")
          ->excludes("--target");
  command
      .add_option("--model", options.model,
                  "The model to ask for. Default: the first that is listed")
      ->needs(url);
  command
      .add_option("--extra-body", options.extra_body,
                  "Fields to add to each request; null removes one")
      ->type_name("JSON")
      ->needs(url);
  command.add_flag("--disable-speculation", options.disable_speculation,
                   "Ask kdtree to decode one token per pass");
  command
      .add_option_function<int>(
          "--timeout",
          [&](int seconds) { options.timeout = std::chrono::seconds(seconds); },
          "Seconds after which a request fails")
      ->check(Between(1, 86'400))
      ->default_str(absl::StrCat(options.timeout.count()));
}

// A saved run has settled all of these.
void AddWorkloadFlags(CLI::App& command, WorkloadOptions& options) {
  const auto number = [&](const char* name, auto& value, double least,
                          double most, const char* help) {
    return command.add_option(name, value, help)
        ->check(Between(least, most))
        ->capture_default_str();
  };
  command.option_defaults()->group("Prompts");
  CLI::Option* file =
      command
          .add_option("--prompts", options.prompt_file,
                      "A .txt, .jsonl or ShareGPT .json file. Default: random")
          ->type_name("FILE");
  command.add_flag("--chat", options.chat, "Send plain prompts as chats");
  number("--turns", options.turns, 1, 1000,
         "Requests in each random or ShareGPT conversation");
  number("--prompt-tokens", options.prompt_tokens, 1, kMaxTokens,
         "Random tokens in each turn")
      ->excludes(file);
  CLI::Option* prefix =
      number("--prefix-tokens", options.prefix_tokens, 0, kMaxTokens,
             "Random tokens that conversations share at their start")
          ->excludes(file);
  number("--prefixes", options.prefixes, 1, kMaxConversations,
         "How many different such starts there are")
      ->needs(prefix);
  number("--max-tokens", options.max_tokens, 1, kMaxTokens,
         "Most tokens in an answer");
  number("--temperature", options.temperature, 0, 100, "0 is greedy");
  command.add_flag("--ignore-eos", options.ignore_eos,
                   "Carry on past the end token, as random prompts always do");

  command.option_defaults()->group("Load");
  CLI::Option* concurrency =
      number("--concurrency", options.concurrencies, 1, kMaxOpenConversations,
             "Conversations open at once; a list such as 1,8,32 is a sweep")
          ->delimiter(',');
  command
      .add_option("--rate", options.rates,
                  "Poisson arrivals a second; a list is a sweep")
      ->check(Between(0.001, 100'000))
      ->delimiter(',')
      ->excludes(concurrency);
  command
      .add_option("--conversations", options.conversations,
                  "At each load. Default: 8 for each that is open, or a "
                  "minute's arrivals, and at least 16")
      ->check(Between(1, kMaxConversations));
  command.add_option("--seed", options.seed, "For random prompts and arrivals")
      ->capture_default_str();
}

}  // namespace

void AddBenchFlags(CLI::App& command, BenchOptions& options) {
  AddServerFlags(command, options.endpoint);
  AddWorkloadFlags(command, options.workload);

  command.option_defaults()->group("Results");
  const auto file = [&](const char* name, std::string& path, const char* help) {
    return command.add_option(name, path, help)->type_name("FILE");
  };
  file("--json", options.json_file, "Write the figures");
  file("--html", options.html_file, "Write a report with plots");
  file("--save", options.save_file, "Record prompts, timings and answers");
  CLI::Option* compare = file("--compare", options.compare_file,
                              "Replay a saved run, and compare with it");
  for (CLI::Option* option : command.get_options()) {
    const std::string& group = option->get_group();
    if (group == "Prompts" || group == "Load") compare->excludes(option);
  }
}

}  // namespace kdtree::load
