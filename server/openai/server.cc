#include "server/openai/server.h"

#include <algorithm>
#include <ctime>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/metrics.h"
#include "server/openai/generation.h"
#include "server/openai/responses.h"
#include "server/request/constraints.h"
#include "server/request/validator.h"

namespace kdtree {
namespace {

void ReplyIfError(const absl::Status& status, HttpExchange& exchange) {
  if (!status.ok()) exchange.Reply(HttpStatusOf(status), ErrorJson(status));
}

}  // namespace

absl::StatusOr<std::unique_ptr<OpenAiServer>> OpenAiServer::Listen(
    const OpenAiOptions& options) {
  std::unique_ptr<OpenAiServer> server(new OpenAiServer);
  server->reader_.replace_images = options.replace_images;
  ASSIGN_OR_RETURN(server->listener_,
                   HttpListener::Listen(options.http, *server));
  return server;
}

OpenAiServer::~OpenAiServer() {
  Drain();
  if (listener_) listener_->Stop();
}

void OpenAiServer::Serve(Engine& engine, std::string model_name) {
  reader_.model_name = model_name;
  serving_since_ = std::time(nullptr);
  intake_.Open(engine, std::move(model_name));
}

void OpenAiServer::Handle(std::shared_ptr<const HttpRequest> request,
                          Exchange exchange) {
  struct Route {
    const char* method;
    std::string_view path;
    absl::Status (OpenAiServer::*answer)(const std::string&, const Exchange&);
    bool always = false;  // Even while loading or draining.
  };
  using enum Completion::Kind;
  static constexpr Route kRoutes[] = {
      {"GET", kReadyPath, &OpenAiServer::Ready},
      {"GET", kLivePath, &OpenAiServer::Live, true},
      {"GET", kMetricsPath, &OpenAiServer::Scrape, true},
      {"GET", "/v1/models", &OpenAiServer::ListModels},
      {"POST", "/v1/chat/completions", &OpenAiServer::Complete<kChat>},
      {"POST", "/v1/completions", &OpenAiServer::Complete<kText>},
      {"POST", "/tokenize", &OpenAiServer::Tokenize},
      {"GET", "/tokenizer_info", &OpenAiServer::DescribeTokenizer},
      {"POST", "/detokenize", &OpenAiServer::Detokenize}};

  const Route* route = std::ranges::find(kRoutes, request->path, &Route::path);
  if (route == std::end(kRoutes)) {
    std::string why = "no such path; the server has";
    for (const Route& known : kRoutes) why.append(" ").append(known.path);
    return exchange->Reply(404, ErrorJson(404, why));
  }
  if (request->method != route->method) {
    return exchange->Reply(
        405, ErrorJson(405, absl::StrCat("this path takes ", route->method)));
  }
  const auto read = [=, this] {
    absl::Status status = exchange->cancelled();
    if (status.ok()) status = (this->*route->answer)(request->body, exchange);
    ReplyIfError(status, *exchange);
  };
  if (route->always) return read();
  ReplyIfError(intake_.RunReader(request->body.size(), read), *exchange);
}

std::string OpenAiServer::DescribeRefusal(int status,
                                          const std::string& why) const {
  return ErrorJson(status, why);
}

absl::Status OpenAiServer::Ready(const std::string& /*body*/,
                                 const Exchange& exchange) {
  const absl::Status health = intake_.engine().health();
  if (!health.ok()) return absl::UnavailableError("the engine has failed");
  exchange->Reply(200, "{}");
  return absl::OkStatus();
}

absl::Status OpenAiServer::Live(const std::string& /*body*/,
                                const Exchange& exchange) {
  exchange->Reply(200, "{}");
  return absl::OkStatus();
}

absl::Status OpenAiServer::Scrape(const std::string& /*body*/,
                                  const Exchange& exchange) {
  const Engine* engine = intake_.loaded_engine();
  const bool ready = engine && intake_.status().ok() && engine->health().ok();
  exchange->ReplyText(
      Metrics::Get().Render(ready, engine, engine ? intake_.model_name() : ""));
  return absl::OkStatus();
}

absl::Status OpenAiServer::ListModels(const std::string& /*body*/,
                                      const Exchange& exchange) {
  exchange->Reply(200, ModelsJson(intake_.model_name(), intake_.engine().info(),
                                  serving_since_));
  return absl::OkStatus();
}

template <Completion::Kind kKind>
absl::Status OpenAiServer::Complete(const std::string& body,
                                    const Exchange& exchange) {
  ASSIGN_OR_RETURN(Completion asked, reader_.ReadCompletion(body, kKind));
  const bool compiles =
      NeedsCompiling(asked.settings, asked.prompts[0], intake_.engine());
  auto validate = [this, exchange, asked = std::move(asked)]() mutable {
    absl::Status status = exchange->cancelled();
    if (status.ok()) {
      status = StartGeneration(std::move(asked), intake_, exchange);
    }
    ReplyIfError(status, *exchange);
  };
  return intake_.RunValidator(compiles, body.size(), std::move(validate));
}

absl::Status OpenAiServer::Tokenize(const std::string& body,
                                    const Exchange& exchange) {
  const Engine& engine = intake_.engine();
  ASSIGN_OR_RETURN(Prompt prompt, reader_.ReadTokenize(body));
  Chat* chat = std::get_if<Chat>(&prompt);
  ASSIGN_OR_RETURN(const std::vector<int32_t> tokens,
                   chat
                       ? TokenizeChat(std::move(*chat), engine)
                       : TokenizePrompt(std::get<std::string>(prompt), engine));
  exchange->Reply(200, TokensJson(tokens, engine.info()));
  return absl::OkStatus();
}

absl::Status OpenAiServer::DescribeTokenizer(const std::string& /*body*/,
                                             const Exchange& exchange) {
  const Tokenizer* tokenizer = intake_.engine().tokenizer();
  if (tokenizer == nullptr)
    return absl::NotFoundError(
        "the server was started with --skip-tokenizer-init");
  exchange->Reply(200, TokenizerJson(*tokenizer));
  return absl::OkStatus();
}

absl::Status OpenAiServer::Detokenize(const std::string& body,
                                      const Exchange& exchange) {
  ASSIGN_OR_RETURN(const std::vector<int32_t> tokens,
                   reader_.ReadDetokenize(body));
  ASSIGN_OR_RETURN(const std::string text,
                   DetokenizeIds(tokens, intake_.engine()));
  exchange->Reply(200, PromptJson(text));
  return absl::OkStatus();
}

}  // namespace kdtree
