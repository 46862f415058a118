#include "tests/schedule/fake_runner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace kdtree {
namespace {

uint32_t Extend(uint32_t hash, int32_t token) {
  return (hash + token + 1) * 0x9E3779B1;
}

}  // namespace

FakeRunner::FakeRunner(const StepLimits& limits, int pages, Script script)
    : limits_(limits),
      script_(std::move(script)),
      slots_(limits.slots,
             {.pages = std::vector<int32_t>(limits.pages_per_slot, kNone)}),
      pages_(pages) {}

FakeRunner::~FakeRunner() {
  EXPECT_TRUE(failed_ || in_flight_.empty()) << "destroyed while running";
}

void FakeRunner::Launch(const StepPlan& plan) {
  EXPECT_FALSE(failed_);
  EXPECT_LT(std::ssize(in_flight_), kStepsInFlight);
  CheckLimits(plan);
  collected_ = {};

  for (const PageGrant& grant : plan.grants) Grant(grant);
  for (const Chunk& chunk : plan.chunks) {
    CheckSlotIsFree(chunk.slot, chunk.position);
  }
  for (const CursorReset& reset : plan.resets) {
    if (std::ranges::count(plan.chunks, reset.slot, &Chunk::slot) == 0) {
      CheckSlotIsFree(reset.slot, reset.cursor.position);
    }
    slots_.at(reset.slot).cursor = reset.cursor;
  }

  Step& step = in_flight_.emplace_back();
  if (script_.seconds) step.seconds = script_.seconds(plan);
  Save(plan);
  std::span<const int32_t> tokens = plan.chunk_tokens;
  for (const Chunk& chunk : plan.chunks) {
    EXPECT_FALSE(step.chunk_ends.contains(chunk.slot)) << "two chunks";
    step.chunk_ends[chunk.slot] = chunk.position + chunk.tokens;
    Prefill(chunk, tokens.first(chunk.tokens));
    tokens = tokens.subspan(chunk.tokens);
  }
  for (const Stream& stream : plan.streams) {
    EXPECT_TRUE(step.streams.insert(stream.slot).second) << "two streams";
    EXPECT_FALSE(step.chunk_ends.contains(stream.slot) && stream.budget > 0);
    step.runs.push_back(Decode(stream));
  }
  Restore(plan);
  script_.on_launch(plan);
}

absl::StatusOr<StepResult> FakeRunner::Collect() {
  CHECK(!in_flight_.empty() && !failed_);
  failed_ = collected_steps_++ == script_.failing_step;
  if (failed_) return absl::InternalError("the device fell over");
  collected_ = std::move(in_flight_.front());
  in_flight_.pop_front();
  return StepResult(collected_.runs.begin(), collected_.runs.end());
}

void FakeRunner::CheckLimits(const StepPlan& plan) const {
  EXPECT_FALSE(plan.streams.empty() && plan.chunks.empty() &&
               plan.restores.empty());
  int rows = 0;
  for (const Stream& stream : plan.streams) {
    EXPECT_TRUE(stream.budget >= 0 && stream.budget <= limits_.tree_budget);
    EXPECT_TRUE(stream.width <= stream.budget &&
                stream.width >= std::min(stream.budget, 1));
    rows += stream.budget + 1;
  }
  EXPECT_LE(rows, limits_.tree_rows);
  int tokens = 0;
  for (const Chunk& chunk : plan.chunks) {
    EXPECT_GT(chunk.tokens, 0);
    tokens += chunk.tokens;
  }
  EXPECT_LE(tokens, limits_.chunk_tokens);
  CHECK(tokens == std::ssize(plan.chunk_tokens));
  std::set<std::pair<int32_t, int32_t>> entries;
  for (const PageGrant& grant : plan.grants) {
    EXPECT_TRUE(entries.emplace(grant.slot, grant.index).second)
        << "a device applies grants in no order";
  }
}

// Only the prompt that a slot is in the middle of may go on while it is in use.
void FakeRunner::CheckSlotIsFree(int slot, int position) const {
  for (const Step& step : in_flight_) {
    const auto chunk = step.chunk_ends.find(slot);
    EXPECT_TRUE(!step.streams.contains(slot) &&
                (chunk == step.chunk_ends.end() || chunk->second == position))
        << "slot still in use";
  }
}

void FakeRunner::Grant(const PageGrant& grant) {
  slots_.at(grant.slot).pages.at(grant.index) = grant.page;
  pages_.at(grant.page).grant = grant;
  pages_.at(grant.page).claimed = false;
}

void FakeRunner::Save(const StepPlan& plan) {
  for (const PageMove& move : plan.saves) {
    host_pages_[move.host_page] = pages_.at(move.page);
    if (std::ranges::count(plan.grants, move.page, &PageGrant::page) == 0)
      in_flight_.back().saving.insert(move.page);
  }
}

void FakeRunner::Restore(const StepPlan& plan) {
  for (const PageMove& move : plan.restores) {
    const PageGrant& grant = pages_.at(move.page).grant;
    Page& page = Claim(grant.slot, grant.index * kPageTokens);
    EXPECT_EQ(page.cells[0].token, kNone) << "restored over written cells";
    page.cells = host_pages_.at(move.host_page).cells;
  }
}

void FakeRunner::Prefill(const Chunk& chunk, std::span<const int32_t> tokens) {
  Context(chunk.slot, chunk.position);
  for (int i = 0; i < chunk.tokens; ++i) {
    Write(chunk.slot, chunk.position + i, tokens[i]);
  }
}

std::vector<Choice> FakeRunner::Decode(const Stream& stream) {
  std::optional<Cursor>& cursor = slots_.at(stream.slot).cursor;
  CHECK(cursor);
  const int depth = std::min(stream.budget, kMaxTreeDepth);
  Claim(stream.slot, cursor->position);
  Claim(stream.slot, cursor->position + depth);

  std::vector<int32_t> context = Context(stream.slot, cursor->position);
  std::vector<Choice> run(1 + std::min(script_.accepted(), depth));
  for (Choice& choice : run) {
    Write(stream.slot, cursor->position, cursor->token);
    context.push_back(cursor->token);
    choice = script_.model(context, stream.sampling);
    std::fill(choice.top + stream.top_logprobs, std::end(choice.top),
              ScoredToken{.token = kNone});
    cursor = {.position = cursor->position + 1, .token = choice.chosen.token};
  }
  return run;
}

std::vector<int32_t> FakeRunner::Context(int slot, int tokens) {
  std::vector<int32_t> context(tokens);
  uint32_t hash = 0;
  int wrong = 0;
  for (int i = 0; i < tokens; ++i) {
    const Cell& cell = Read(slot, i);
    context[i] = cell.token;
    hash = Extend(hash, cell.token);
    wrong += cell.token == kNone || cell.hash != hash;
  }
  EXPECT_EQ(wrong, 0) << "read cells that are unwritten or another prompt's";
  const auto pages = slots_[slot].pages.begin();
  in_flight_.back().pages.insert(pages, pages + CeilDiv(tokens, kPageTokens));
  return context;
}

// The first claim after a grant wipes the page, which any sharer would notice.
FakeRunner::Page& FakeRunner::Claim(int slot, int position) {
  const int index = position / kPageTokens;
  const int32_t number = slots_.at(slot).pages.at(index);
  Page& page = pages_.at(number);
  CHECK(page.grant.slot == slot && page.grant.index == index);
  EXPECT_FALSE(in_flight_.back().saving.contains(number)) << "being saved";
  if (!std::exchange(page.claimed, true)) {
    for (const Step& step : in_flight_) {
      EXPECT_FALSE(step.pages.contains(number)) << "page still in use";
    }
    page.cells = {};
  }
  in_flight_.back().pages.insert(number);
  return page;
}

void FakeRunner::Write(int slot, int position, int32_t token) {
  Cell& cell = Claim(slot, position).cells[position % kPageTokens];
  EXPECT_EQ(cell.token, kNone) << "computed twice";
  cell = {token,
          Extend(position > 0 ? Read(slot, position - 1).hash : 0, token)};
}

const FakeRunner::Cell& FakeRunner::Read(int slot, int position) const {
  const int32_t page = slots_.at(slot).pages.at(position / kPageTokens);
  return pages_.at(page).cells[position % kPageTokens];
}

}  // namespace kdtree
