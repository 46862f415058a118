#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/json.h"
#include "base/status.h"
#include "client/load/endpoint.h"
#include "client/load/http.h"
#include "nlohmann/json.hpp"

namespace kdtree::load {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxEventBytes = size_t{16} << 20;

absl::Status Append(std::string_view bytes, std::string& text) {
  text += bytes;
  if (text.size() <= kMaxEventBytes) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(
      "the server sent a message of more than ", kMaxEventBytes, " bytes"));
}

std::string TextOf(const Json& json) {
  return json.is_string() ? json.get<std::string>() : "";
}

int CountOf(const Json& json) {
  return json.is_number_unsigned() ? json.get<int>() : 0;
}

const Json& FirstOf(const Json& list) {
  return list.is_array() && !list.empty() ? list.front() : list;
}

// Reads the server-sent events of one answer.
class AnswerReader {
 public:
  explicit AnswerReader(const OnChunk& on_chunk) : on_chunk_(on_chunk) {}

  absl::Status Read(std::string_view bytes) {
    for (size_t end = 0; (end = bytes.find('\n')) != bytes.npos;) {
      RETURN_IF_ERROR(Append(bytes.substr(0, end), line_));
      RETURN_IF_ERROR(ReadLine(std::exchange(line_, {})));
      bytes.remove_prefix(end + 1);
    }
    return Append(bytes, line_);
  }

  absl::StatusOr<v1::Usage> Finish() const {
    if (!done_) return absl::DataLossError("the stream ended without [DONE]");
    if (!usage_) return absl::DataLossError("the stream reported no usage");
    return *usage_;
  }

 private:
  absl::Status ReadLine(absl::string_view line) {
    if (!absl::ConsumePrefix(&line, "data:")) return absl::OkStatus();
    line = absl::StripAsciiWhitespace(line);
    if (line == "[DONE]") {
      done_ = true;
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const Json event,
                     ParseJsonObject({line.data(), line.size()}, "an event"));
    if (const Json& error = Member(event, "error"); !error.is_null()) {
      return absl::UnknownError("the stream failed: " + Excerpt(error));
    }
    ReadChoice(FirstOf(Member(event, "choices")));
    ReadUsage(Member(event, "usage"));
    return absl::OkStatus();
  }

  // A chat's role may come before any token exists, so it is no chunk. An empty
  // finish is one only if the whole answer has no text.
  void ReadChoice(const Json& choice) {
    const Json& delta = Member(choice, "delta");
    const std::string text =
        TextOf(Member(choice, "text")) + TextOf(Member(delta, "content"));
    std::string reasoning = TextOf(Member(delta, "reasoning"));
    if (reasoning.empty()) {
      reasoning = TextOf(Member(delta, "reasoning_content"));
    }
    if (!text.empty() || !reasoning.empty() ||
        !Member(delta, "tool_calls").empty() ||
        (!begun_ && Member(choice, "finish_reason").is_string())) {
      begun_ = true;
      on_chunk_(reasoning, text);
    }
  }

  void ReadUsage(const Json& json) {
    const Json& output = Member(json, "completion_tokens");
    if (!output.is_number_unsigned()) return;
    v1::Usage& usage = usage_.emplace();
    usage.set_completion_tokens(CountOf(output));
    usage.set_prompt_tokens(CountOf(Member(json, "prompt_tokens")));
    usage.set_cached_tokens(CountOf(
        Member(Member(json, "prompt_tokens_details"), "cached_tokens")));
    usage.set_target_forwards(CountOf(Member(json, "target_forwards")));
  }

  const OnChunk& on_chunk_;
  std::string line_;
  bool begun_ = false;
  bool done_ = false;
  std::optional<v1::Usage> usage_;
};

Json ToJson(const v1::Tool& tool) {
  Json function = {{"name", tool.name()}};
  if (tool.has_description()) function["description"] = tool.description();
  if (tool.has_strict()) function["strict"] = tool.strict();
  if (!tool.parameters().empty()) {
    function["parameters"] =
        ParseJsonObject(tool.parameters(), "parameters").value_or(Json());
  }
  return {{"type", "function"}, {"function", std::move(function)}};
}

// People give the address both with and without the API's own prefix.
std::string ApiRoot(const std::string& url) {
  return absl::StrCat(absl::StripSuffix(absl::StripSuffix(url, "/"), "/v1"),
                      "/v1");
}

class OpenAiEndpoint final : public Endpoint {
 public:
  OpenAiEndpoint(const EndpointOptions& options, Json extra_body)
      : root_(ApiRoot(options.url)),
        model_(options.model),
        disable_speculation_(options.disable_speculation),
        extra_body_(std::move(extra_body)),
        http_(options) {}

  absl::Status FindModel() {
    if (!model_.empty()) return absl::OkStatus();
    const std::string url = root_ + "/models";
    std::string body;
    RETURN_IF_ERROR(http_.Call(
        url, "", [&](std::string_view bytes) { return Append(bytes, body); }));
    ASSIGN_OR_RETURN(const Json models, ParseJsonObject(body, url));
    model_ = TextOf(Member(FirstOf(Member(models, "data")), "id"));
    if (!model_.empty()) return absl::OkStatus();
    return absl::NotFoundError(url + " lists no model; name one with --model");
  }

  std::string name() const override {
    return absl::StrCat(model_, " at ", root_,
                        disable_speculation_ ? " (speculation off)" : "");
  }

  absl::StatusOr<v1::Usage> Stream(const Query& query,
                                   const OnChunk& on_chunk) override {
    AnswerReader reader(on_chunk);
    RETURN_IF_ERROR(
        http_.Call(root_ + (query.chat ? "/chat/completions" : "/completions"),
                   Body(query),
                   [&](std::string_view bytes) { return reader.Read(bytes); }));
    return reader.Finish();
  }

 private:
  std::string Body(const Query& query) const {
    Json body = {{"model", model_},
                 {"max_tokens", query.max_tokens},
                 {"temperature", query.temperature},
                 {"cache_salt", query.cache_salt},
                 {"stream", true}};
    body["stream_options"]["include_usage"] = true;
    if (query.ignore_eos) body["ignore_eos"] = true;
    if (disable_speculation_) body["disable_speculation"] = true;
    if (query.chat) {
      for (const v1::ChatMessage& message : query.messages) {
        body["messages"].push_back(
            {{"role", message.role()}, {"content", message.content()}});
      }
      for (const v1::Tool& tool : query.tools)
        body["tools"].push_back(ToJson(tool));
    } else {
      body["prompt"] = query.PlainPrompt();
    }
    body.merge_patch(extra_body_);
    return body.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/false,
                     Json::error_handler_t::replace);
  }

  const std::string root_;
  std::string model_;
  const bool disable_speculation_;
  const Json extra_body_;
  HttpClient http_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> ConnectOpenAi(
    const EndpointOptions& options) {
  ASSIGN_OR_RETURN(Json extra_body,
                   ParseJsonObject(options.extra_body, "--extra-body"));
  auto endpoint =
      std::make_unique<OpenAiEndpoint>(options, std::move(extra_body));
  RETURN_IF_ERROR(endpoint->FindModel());
  return endpoint;
}

}  // namespace kdtree::load
