#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "engine/step/plan.h"

namespace kdtree {

using Model =
    std::function<Choice(std::span<const int32_t> context, const Sampling&)>;

// A device whose KV cells hold the tokens themselves, each with a hash of those
// before it. Its model reads them through the page table, so a wrong page,
// position or cursor shows. Any breach of the contracts in plan.h fails the
// running test.
class FakeRunner final : public StepRunner {
 public:
  struct Script {
    Model model;
    // How many drafts a stream accepts, if its tree can be that deep.
    std::function<int()> accepted;
    // Sees each plan, on the scheduler's thread, while its step is in flight.
    std::function<void(const StepPlan&)> on_launch;
    std::optional<int> failing_step;
    // How long a step is said to take.
    std::function<double(const StepPlan&)> seconds;
  };

  FakeRunner(const StepLimits& limits, int pages, Script script);
  ~FakeRunner() override;

  void Launch(const StepPlan& plan) override;
  absl::StatusOr<StepResult> Collect() override;
  double step_seconds() const override { return collected_.seconds; }
  std::span<const DraftRecord> drafts() const override { return {}; }

 private:
  static constexpr int32_t kNone = -1;

  struct Cell {
    int32_t token = kNone;
    uint32_t hash = 0;
  };
  struct Page {
    std::array<Cell, kPageTokens> cells;
    PageGrant grant = {.slot = kNone};  // The latest.
    bool claimed = false;               // For writing, since then.
  };
  struct Slot {
    std::vector<int32_t> pages;
    std::optional<Cursor> cursor;
  };
  struct Step {
    std::map<int32_t, int> chunk_ends;  // By slot.
    std::set<int32_t> streams;          // Their slots.
    std::set<int32_t> pages;            // That it reads or writes.
    std::set<int32_t> saving;           // Pages that are copied while it runs.
    std::vector<std::vector<Choice>> runs;
    double seconds = 0;
  };

  void CheckLimits(const StepPlan& plan) const;
  void CheckSlotIsFree(int slot, int position) const;
  void Grant(const PageGrant& grant);
  void Save(const StepPlan& plan);
  void Restore(const StepPlan& plan);
  void Prefill(const Chunk& chunk, std::span<const int32_t> tokens);
  std::vector<Choice> Decode(const Stream& stream);
  std::vector<int32_t> Context(int slot, int tokens);
  Page& Claim(int slot, int position);
  void Write(int slot, int position, int32_t token);
  const Cell& Read(int slot, int position) const;

  const StepLimits limits_;
  const Script script_;
  std::vector<Slot> slots_;
  std::vector<Page> pages_;
  std::map<int32_t, Page> host_pages_;
  std::deque<Step> in_flight_;  // During Launch, the last is being run.
  Step collected_;
  int collected_steps_ = 0;
  bool failed_ = false;
};

}  // namespace kdtree
