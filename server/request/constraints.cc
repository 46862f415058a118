#include "server/request/constraints.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/grammar/guide.h"
#include "server/limits.h"
#include "server/refusal.h"

namespace kdtree {
namespace {

using Kind = GrammarSource::Kind;

constexpr char kNoArguments[] = R"({"additionalProperties": false})";

absl::StatusOr<std::vector<ConstraintSources::Function>> Callable(
    const Chat& chat) {
  RETURN_IF_ERROR(CheckCount("tools", chat.tools.size(), kMaxTools));
  std::vector<ConstraintSources::Function> functions;
  std::set<std::string_view> names;
  for (size_t i = 0; i < chat.tools.size(); ++i) {
    const Tool& tool = chat.tools[i];
    const std::string place = absl::StrCat("tools[", i, "]");
    if (!names.insert(tool.name).second) {
      return Refuse(place + ".name", "is that of an earlier tool");
    }
    if (chat.tool_choice == ToolChoice::kNone ||
        (chat.named_tool && tool.name != chat.named_tool)) {
      continue;
    }
    functions.push_back(
        {.name = tool.name,
         .field = place + ".parameters",
         .arguments = {
             tool.strict.value_or(false) ? Kind::kStrictArguments
                                         : Kind::kArguments,
             tool.parameters.empty() ? kNoArguments : tool.parameters}});
  }
  if (chat.tool_choice == ToolChoice::kRequired && functions.empty()) {
    return Refuse("tool_choice", chat.named_tool
                                     ? "names no function that is in tools"
                                     : "requires a call, but there is no tool");
  }
  return functions;
}

// The field that insists on a form, or null.
const char* Demand(const ConstraintSources& sources) {
  if (sources.answer) return "response_format";
  if (sources.must_call) return "tool_choice";
  const auto strict = [](const ConstraintSources::Function& function) {
    return function.arguments.kind == Kind::kStrictArguments;
  };
  return std::ranges::any_of(sources.functions, strict) ? "tools" : nullptr;
}

absl::StatusOr<GrammarPtr> CompileFor(const std::string& field,
                                      const GrammarSource& source,
                                      GrammarCompiler& compiler) {
  absl::StatusOr<GrammarPtr> grammar = compiler.Compile(source);
  if (grammar.ok()) return grammar;
  return Refuse(field, "cannot be enforced: ", grammar.status().message());
}

}  // namespace

bool NeedsCompiling(const ClientRequest& settings, const Prompt& prompt,
                    const Engine& engine) {
  const absl::StatusOr<ConstraintSources> sources =
      ConstraintSources::Of(settings, prompt, engine);
  if (!sources.ok()) return false;
  const auto is_new = [&](const std::optional<GrammarSource>& source) {
    return source && !engine.grammars()->Has(*source);
  };
  return is_new(sources->answer) || is_new(sources->call_id) ||
         std::ranges::any_of(sources->functions, is_new,
                             &ConstraintSources::Function::arguments);
}

absl::StatusOr<ConstraintSources> ConstraintSources::Of(
    const ClientRequest& settings, const Prompt& prompt, const Engine& engine) {
  ConstraintSources sources;
  if (settings.json_schema) {
    sources.answer = {Kind::kSchema, *settings.json_schema};
  }
  if (const Chat* chat = std::get_if<Chat>(&prompt)) {
    ASSIGN_OR_RETURN(sources.functions, Callable(*chat));
    sources.must_call = chat->tool_choice == ToolChoice::kRequired;
  }

  // With `min_tokens`, the only token that a grammar allows could be barred.
  if (engine.grammars() == nullptr || settings.min_tokens > 0) {
    const char* demand = Demand(sources);
    if (demand == nullptr) return ConstraintSources{};
    return Refuse(demand, settings.min_tokens > 0
                              ? "cannot be enforced together with min_tokens"
                              : "cannot be enforced without a tokenizer");
  }
  std::vector<std::string> names;
  names.reserve(sources.functions.size());
  for (const Function& function : sources.functions) {
    names.push_back(function.name);
  }
  if (!names.empty()) sources.call_id = GrammarSource::CallIds(names);
  return sources;
}

absl::StatusOr<std::shared_ptr<const Constraint>> ConstraintSources::Compile(
    const std::optional<ReplyOptions>& reply, const Engine& engine) const {
  if (!answer && !call_id) return nullptr;
  GrammarCompiler& compiler = *engine.grammars();
  Constraint form = {.tokens = compiler.tokens(), .must_call = must_call};
  if (reply && reply->starts_in_reasoning) {
    form.reasoning = Constraint::Reasoning::kBegun;
  } else if (reply && engine.info().chat_format == ChatFormat::kK2Thinking) {
    form.reasoning = Constraint::Reasoning::kMayBegin;
  }
  if (answer) {
    ASSIGN_OR_RETURN(form.answer,
                     CompileFor("response_format", *answer, compiler));
  }
  if (call_id) {
    ASSIGN_OR_RETURN(form.call_id, CompileFor("tools", *call_id, compiler));
  }
  for (const Function& function : functions) {
    ASSIGN_OR_RETURN(form.arguments[function.name],
                     CompileFor(function.field, function.arguments, compiler));
  }
  return std::make_shared<const Constraint>(std::move(form));
}

}  // namespace kdtree
