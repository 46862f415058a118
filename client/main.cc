#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "base/api_key_source.h"
#include "base/file.h"
#include "base/status.h"
#include "base/tls.h"
#include "client/chat.h"
#include "client/client.h"
#include "client/commands.h"
#include "client/load/bench.h"
#include "client/load/flags.h"
#include "client/terminal.h"

namespace kdtree {
namespace {

constexpr int kExitFailed = 1;
constexpr int kExitBadFlags = 2;

constexpr char kDemoPrompt[] =
    "class Queue:\n    \"\"\"A first-in, first-out queue.\"\"\"\n\n"
    "    def __init__(self";

// A request as the command line gives it. The server checks the values.
struct RequestFlags {
  std::string prompt;
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;
  std::optional<uint64_t> seed;
  std::optional<float> min_p;
  std::optional<float> frequency_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> repetition_penalty;
  // CLI11 would leave a missing bias unset. As NaN, the server refuses it.
  std::vector<std::pair<int32_t, std::optional<float>>> logit_bias;
  int min_tokens = 0;
  std::vector<std::string> stop;
  bool ignore_eos = false;
  bool disable_speculation = false;
};

void AddAnswerFlags(CLI::App& command, RequestFlags& flags) {
  command.add_option("--max-tokens", flags.max_tokens,
                     "Most tokens in the answer");
  command.add_option("--temperature", flags.temperature, "0 is greedy");
  command.add_option("--top-p", flags.top_p,
                     "Sample from the likeliest tokens up to this probability");
  command.add_option("--top-k", flags.top_k,
                     "Sample from this many of the likeliest tokens");
  command.add_option("--min-p", flags.min_p,
                     "Drop tokens this much less likely than the first");
  command.add_option("--frequency-penalty", flags.frequency_penalty,
                     "Lowers a logit for each use of its token");
  command.add_option("--presence-penalty", flags.presence_penalty,
                     "Lowers a logit once its token is used");
  command.add_option(
      "--repetition-penalty", flags.repetition_penalty,
      "Scales down the logits of tokens in the prompt or answer");
  command
      .add_option("--logit-bias", flags.logit_bias,
                  "Adds to a token's logit; may be repeated")
      ->type_name("ID=BIAS")
      ->delimiter('=')
      ->allow_extra_args(false);
  command.add_option("--min-tokens", flags.min_tokens,
                     "Bars the end token for this many tokens");
  command.add_option("--seed", flags.seed, "Makes sampling repeatable");
  command.add_option("--stop", flags.stop, "Text to stop at; may be repeated")
      ->allow_extra_args(false);
  command.add_flag("--ignore-eos", flags.ignore_eos,
                   "Carry on past the model's end token");
}

void AddRequestFlags(CLI::App& command, RequestFlags& flags) {
  command.add_option("prompt", flags.prompt,
                     "Text to continue, or - to read standard input");
  AddAnswerFlags(command, flags);
}

struct ChatFlags {
  RequestFlags answers;
  std::optional<std::string> system;
  bool no_thinking = false;
};

void AddChatFlags(CLI::App& command, ChatFlags& flags) {
  command.add_option("--system", flags.system,
                     "A system message to start with");
  command.add_flag("--no-thinking", flags.no_thinking,
                   "Answer without reasoning first");
  AddAnswerFlags(command, flags.answers);
}

struct ServerFlags {
  std::string target = "127.0.0.1:50051";
  std::optional<std::string> key_file;
  bool ssl = false;
  TlsFiles tls;
};

void AddServerFlags(CLI::App& command, ServerFlags& flags) {
  command.add_option("--target", flags.target, "The server")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  command
      .add_option("--api-key-file", flags.key_file,
                  std::string("Send its first key. Default: that in $") +
                      kApiKeyVariable)
      ->type_name("FILE");
  command.add_flag("--ssl", flags.ssl, "Use TLS; the next three imply it");
  const auto add_file = [&](const char* flag, std::string& path,
                            const char* help) {
    return command.add_option(flag, path, help)->check(CLI::ExistingFile);
  };
  add_file("--ssl-ca-certs", flags.tls.authorities,
           "Authorities to trust, in PEM. Default: the system's");
  CLI::Option* certificates = add_file("--ssl-certfile", flags.tls.certificates,
                                       "A client certificate to show");
  certificates->needs(
      add_file("--ssl-keyfile", flags.tls.key, "Its private key")
          ->needs(certificates));
}

// Reads the files that `flags` name, and says in `server` how to reach it.
absl::Status ReadCredentials(const ServerFlags& flags,
                             load::EndpointOptions& server) {
  ASSIGN_OR_RETURN(const std::vector<std::string> keys,
                   ReadApiKeys(flags.key_file));
  ASSIGN_OR_RETURN(const Tls tls, ReadTls(flags.tls));
  server.target = flags.target;
  if (!keys.empty()) server.api_key = keys.front();
  if (flags.ssl || !tls.authorities.empty() || !tls.certificates.empty()) {
    server.tls = tls;
  }
  return absl::OkStatus();
}

std::string ReadPrompt() {
  if (isatty(STDIN_FILENO)) std::cerr << "Type a prompt, then Ctrl-D.\n";
  const std::string text(std::istreambuf_iterator<char>(std::cin), {});
  return std::string(absl::StripPrefix(text, kByteOrderMark));
}

v1::GenerateRequest ToRequest(const RequestFlags& flags) {
  v1::GenerateRequest request;
  request.set_prompt(flags.prompt == "-" ? ReadPrompt() : flags.prompt);
  if (flags.max_tokens) request.set_max_tokens(*flags.max_tokens);
  v1::Sampling& sampling = *request.mutable_sampling();
  if (flags.temperature) sampling.set_temperature(*flags.temperature);
  if (flags.top_p) sampling.set_top_p(*flags.top_p);
  if (flags.top_k) sampling.set_top_k(*flags.top_k);
  if (flags.seed) sampling.set_seed(*flags.seed);
  if (flags.min_p) sampling.set_min_p(*flags.min_p);
  if (flags.frequency_penalty)
    sampling.set_frequency_penalty(*flags.frequency_penalty);
  if (flags.presence_penalty)
    sampling.set_presence_penalty(*flags.presence_penalty);
  if (flags.repetition_penalty)
    sampling.set_repetition_penalty(*flags.repetition_penalty);
  for (const auto& [token, bias] : flags.logit_bias) {
    (*sampling.mutable_logit_bias())[token] = bias.value_or(NAN);
  }
  request.set_min_tokens(flags.min_tokens);
  for (const std::string& stop : flags.stop) request.add_stop(stop);
  request.set_ignore_eos(flags.ignore_eos);
  request.set_disable_speculation(flags.disable_speculation);
  return request;
}

v1::GenerateRequest ToRequest(const ChatFlags& flags) {
  v1::GenerateRequest request = ToRequest(flags.answers);
  v1::Chat& chat = *request.mutable_chat();
  if (flags.no_thinking) chat.set_thinking(false);
  if (flags.system) {
    v1::ChatMessage& message = *chat.add_messages();
    message.set_role("system");
    message.set_content(*flags.system);
  }
  return request;
}

int Main(int argc, char** argv) {
  CLI::App app("The command-line client of kdtree-server.", "kdtree");
  app.set_version_flag("--version", "kdtree " KDTREE_VERSION);
  app.require_subcommand(1);
  ServerFlags server_flags;
  AddServerFlags(app, server_flags);

  RequestFlags generate_flags = {.prompt = "-"};
  CLI::App& generate =
      *app.add_subcommand("generate", "Stream the continuation of a prompt");
  AddRequestFlags(generate, generate_flags);
  generate.add_flag("--disable-speculation", generate_flags.disable_speculation,
                    "Decode one token per pass");
  AddServerFlags(generate, server_flags);

  ChatFlags chat_flags;
  CLI::App& chat = *app.add_subcommand(
      "chat", "Hold a conversation, with reasoning shown apart from answers");
  AddChatFlags(chat, chat_flags);
  AddServerFlags(chat, server_flags);

  RequestFlags demo_flags = {
      .prompt = kDemoPrompt, .max_tokens = 96, .temperature = 0};
  CLI::App& demo = *app.add_subcommand(
      "demo",
      "Compare answers with and without speculation (by default, 96 greedy "
      "tokens of Python)");
  AddRequestFlags(demo, demo_flags);
  AddServerFlags(demo, server_flags);

  load::BenchOptions bench_options;
  CLI::App& bench = *app.add_subcommand(
      "bench", "Load-test this server, or any that has the OpenAI API");
  AddServerFlags(bench, server_flags);
  load::AddBenchFlags(bench, bench_options);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitBadFlags;
  }

  load::EndpointOptions& server = bench_options.endpoint;
  if (const absl::Status read = ReadCredentials(server_flags, server);
      !read.ok()) {
    std::cerr << "kdtree: " << Printable(std::string(read.message())) << "\n";
    return kExitBadFlags;
  }
  const Client client(server.target, server.api_key, server.tls);
  const absl::Status status =
      bench.parsed()  ? load::RunBench(bench_options)
      : chat.parsed() ? RunChat(client, ToRequest(chat_flags))
      : demo.parsed() ? RunDemo(client, ToRequest(demo_flags))
                      : RunGenerate(client, ToRequest(generate_flags));
  if (status.ok()) return 0;
  std::cerr << "kdtree: " << Printable(status.ToString()) << "\n";
  return kExitFailed;
}

}  // namespace
}  // namespace kdtree

// CLI11 throws outside parse() only if the flags above are declared wrongly.
// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) { return kdtree::Main(argc, argv); }
