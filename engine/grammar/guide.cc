#include "engine/grammar/guide.h"

#include <algorithm>
#include <utility>

#include "engine/text/chat_markers.h"

namespace kdtree {
namespace {

// JSON may have any amount of white space, and a model that would rather not
// write JSON can go on with that for ever.
constexpr int kMaxBlanks = 8;

// Unless that would leave nothing.
void Remove(const std::vector<uint32_t>& tokens, std::vector<uint32_t>& mask) {
  const auto within = [](uint32_t a, uint32_t b) { return (a & ~b) == 0; };
  if (std::ranges::equal(mask, tokens, within)) return;
  for (size_t i = 0; i < mask.size(); ++i) mask[i] &= ~tokens[i];
}

}  // namespace

Guide::Guide(std::shared_ptr<const Constraint> constraint)
    : constraint_(std::move(constraint)) {
  using enum Constraint::Reasoning;
  state_ = Enter(
      constraint_->reasoning == kBegun ? Part::kReasoning : Part::kAnswer, {});
  state_.may_think = constraint_->reasoning == kMayBegin;
}

void Guide::ForEachMask(const Draft& draft, const Visit& visit) {
  std::vector<uint32_t> mask(constraint_->tokens->ordinary.size());
  Walk(state_, 0, draft, visit, mask);
}

std::vector<Guide::Exit> Guide::Exits(const State& state) const {
  const Constraint& form = *constraint_;
  const TokenClasses& tokens = *form.tokens;
  const bool complete = !state.matcher || state.matcher->complete();
  std::vector<Exit> exits;
  const auto add = [&](bool allowed, std::optional<int32_t> token, Part part) {
    if (allowed && token) exits.push_back({*token, part});
  };
  bool may_end = false;
  switch (state.part) {
    case Part::kReasoning:
      add(true, tokens.think_end, Part::kAnswer);
      add(form.call_id != nullptr, tokens.section, Part::kSection);
      may_end = !form.answer && !form.must_call;
      break;
    case Part::kAnswer:
      add(state.may_think && !state.begun, tokens.think, Part::kReasoning);
      add(form.call_id && !(form.answer && state.begun), tokens.section,
          Part::kSection);
      may_end = complete && !form.must_call;
      break;
    case Part::kSection:
      add(true, tokens.call, Part::kCallId);
      add(state.begun, tokens.section_end, Part::kAfterCalls);
      break;
    case Part::kCallId:
      add(complete, tokens.arguments, Part::kArguments);
      break;
    case Part::kArguments:
      add(complete, tokens.call_end, Part::kSection);
      break;
    case Part::kAfterCalls:
    case Part::kEnded:
      may_end = true;
  }
  for (const int32_t end : tokens.end_tokens) add(may_end, end, Part::kEnded);
  return exits;
}

bool Guide::TakesText(const State& state) const {
  return state.matcher || state.part == Part::kReasoning ||
         (state.part == Part::kAnswer && !constraint_->must_call);
}

Guide::State Guide::Enter(Part part, const State& from) const {
  const Constraint& form = *constraint_;
  GrammarPtr grammar;
  if (part == Part::kAnswer && !form.must_call) grammar = form.answer;
  if (part == Part::kCallId) grammar = form.call_id;
  if (part == Part::kArguments) {
    grammar = form.arguments.at(CallId::Parse(from.call_id).name);
  }
  return {.part = part,
          .begun = from.part == Part::kArguments,
          .matcher = grammar ? std::make_shared<Matcher>(*grammar) : nullptr};
}

bool Guide::Advance(State& state, int32_t token) const {
  const TokenClasses& tokens = *constraint_->tokens;
  if (state.part == Part::kEnded) return true;
  if (!HasToken(tokens.ordinary, token)) {
    const std::vector<Exit> exits = Exits(state);
    const auto exit = std::ranges::find(exits, token, &Exit::token);
    if (exit == exits.end()) return false;
    state = Enter(exit->part, state);
    return true;
  }
  if (!TakesText(state) || (state.matcher && !state.matcher->Push(token))) {
    return false;
  }
  state.begun = true;
  state.blanks = HasToken(tokens.blank, token) ? state.blanks + 1 : 0;
  if (state.part == Part::kCallId) {
    state.call_id += tokens.tokenizer.Bytes(token);
  }
  return true;
}

// Returns false if no token may come.
bool Guide::Fill(const State& state, std::vector<uint32_t>& mask) const {
  const TokenClasses& tokens = *constraint_->tokens;
  if (state.matcher) {
    state.matcher->Fill(mask);
    if (state.blanks >= kMaxBlanks) Remove(tokens.blank, mask);
  } else if (TakesText(state)) {
    mask = tokens.ordinary;
  } else {
    std::ranges::fill(mask, 0);
  }
  for (const Exit& exit : Exits(state)) AddToken(mask, exit.token);
  return std::ranges::any_of(mask, std::identity());
}

void Guide::Walk(const State& state, int node, const Draft& draft,
                 const Visit& visit, std::vector<uint32_t>& mask) const {
  if (state.part == Part::kEnded || !Fill(state, mask)) return;
  visit(node, mask);
  for (int child = node + 1; child < std::ssize(draft.tokens); ++child) {
    if (draft.parents[child] != node) continue;
    State next = state;
    if (!Advance(next, draft.tokens[child])) continue;
    Walk(next, child, draft, visit, mask);
    if (next.matcher && next.matcher == state.matcher) next.matcher->Pop();
  }
}

}  // namespace kdtree
