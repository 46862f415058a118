// The input is a byte that picks the route and the server's options, then a
// body of JSON, a GenerateRequest or a bare JSON Schema. A request that passes
// the validator keeps the promises of engine/request.h.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>

#include "base/check.h"
#include "base/status.h"
#include "engine/grammar/compiler.h"
#include "engine/grammar/guide.h"
#include "server/grpc/proto_mapping.h"
#include "server/openai/requests.h"
#include "server/request/validator.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/text/small_vocabulary.h"

namespace kdtree {
namespace {

constexpr int kVocabSize = 512;
constexpr int kContext = 8192;
constexpr int kAnswerTokens = 24;

// All that the validator asks of an engine.
class IdleEngine final : public Engine {
 public:
  IdleEngine(ChatFormat format, GrammarCompiler* grammars)
      : info_{.vocab_size = kVocabSize,
              .max_model_len = kContext,
              .chat_format = format},
        grammars_(grammars) {}

  const ModelInfo& info() const override { return info_; }
  const Tokenizer* tokenizer() const override { return &ByteTokenizer(); }
  GrammarCompiler* grammars() const override { return grammars_; }
  RequestId Submit(Request, std::shared_ptr<Listener>) override {
    std::abort();
  }
  void Cancel(RequestId, absl::Status) override {}
  EngineLoad load() const override { return {}; }
  void WatchSteps(std::function<void(const StepReport&)>) override {}
  absl::Status health() const override { return absl::OkStatus(); }

 private:
  ModelInfo info_;
  GrammarCompiler* grammars_;
};

bool IsToken(int32_t id) { return id >= 0 && id < kVocabSize; }

// Starts an answer at random. The guide takes any token that its mask allows.
void Wander(Guide guide) {
  std::minstd_rand random;
  for (int step = 0; step < kAnswerTokens; ++step) {
    std::optional<int32_t> next;
    guide.ForEachMask({}, [&](int /*node*/, std::span<const uint32_t> mask) {
      auto token = static_cast<int32_t>(random() % kVocabSize);
      while ((mask[token / 32] >> token % 32 & 1) == 0) {
        token = (token + 1) % kVocabSize;
      }
      next = token;
    });
    if (!next) return;
    CHECK(guide.Push(*next));
  }
}

absl::Status Admit(ClientRequest asked, const Engine& engine) {
  ASSIGN_OR_RETURN(const Request request, Validate(std::move(asked), engine));
  CHECK(!request.prompt.empty() && request.max_tokens >= 1);
  CHECK(std::ssize(request.prompt) + request.max_tokens <= kContext);
  CHECK(std::ranges::all_of(request.prompt, IsToken));
  CHECK(std::ranges::all_of(request.stop_token_ids, IsToken));
  for (const auto& [token, bias] : request.logit_bias) {
    CHECK(IsToken(token) && std::isfinite(bias));
  }
  for (const std::string& stop : request.stop) {
    CHECK(!stop.empty() && IsUtf8(stop));
  }
  const Sampling& sampling = request.sampling;
  CHECK(std::isfinite(sampling.temperature) &&
        std::isfinite(sampling.top_p + sampling.min_p +
                      sampling.frequency_penalty + sampling.presence_penalty +
                      sampling.repetition_penalty));
  if (request.constraint) Wander(Guide(request.constraint));
  return absl::OkStatus();
}

absl::Status ServeCompletion(const RequestReader& reader, std::string_view body,
                             Completion::Kind kind, const Engine& engine) {
  ASSIGN_OR_RETURN(Completion completion, reader.ReadCompletion(body, kind));
  for (Prompt& prompt : completion.prompts) {
    completion.settings.prompt = std::move(prompt);
    RETURN_IF_ERROR(Admit(completion.settings, engine));
  }
  return absl::OkStatus();
}

absl::Status ServeGrpc(std::string_view body, const Engine& engine) {
  const google::protobuf::LogSilencer quiet;
  v1::GenerateRequest message;
  if (!message.ParseFromArray(body.data(), static_cast<int>(body.size()))) {
    return absl::InvalidArgumentError("not a message");
  }
  RETURN_IF_ERROR(RefuseUnknownFields(message));
  return Admit(FromProto(std::move(message)), engine);
}

absl::Status ServeSchema(const std::string& schema, bool of_tool,
                         const Engine& engine) {
  if (!of_tool) return Admit({.prompt = "a", .json_schema = schema}, engine);
  return Admit({.prompt = Chat{.messages = {{.role = "user"}},
                               .tools = {{.name = "f", .parameters = schema}},
                               .tool_choice = ToolChoice::kRequired}},
               engine);
}

absl::Status Serve(uint8_t choice, std::string_view body) {
  static GrammarCompiler grammars(ByteTokenizer(), kVocabSize);
  const IdleEngine engine(static_cast<ChatFormat>(choice >> 3 & 3),
                          choice & 64 ? &grammars : nullptr);
  const RequestReader reader = {.model_name = "kimi",
                                .replace_images = (choice & 32) != 0};
  switch (choice & 7) {
    case 0:
      return ServeGrpc(body, engine);
    case 1:
      return ServeCompletion(reader, body, Completion::Kind::kText, engine);
    case 2:
      return reader.ReadTokenize(body).status();
    case 3: {
      ASSIGN_OR_RETURN(const auto ids, reader.ReadDetokenize(body));
      return DetokenizeIds(ids, engine).status();
    }
    case 5:
    case 6:
      return ServeSchema(std::string(body), (choice & 7) == 6, engine);
    default:
      return ServeCompletion(reader, body, Completion::Kind::kChat, engine);
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  if (input.empty()) return;
  const absl::Status status = Serve(input[0], input.substr(1));
  // Anything else would blame the server.
  CHECK(status.ok() || absl::IsInvalidArgument(status) ||
        absl::IsNotFound(status));
}

}  // namespace kdtree
