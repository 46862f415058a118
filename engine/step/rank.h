// One rank: its share of both models, and the step that runs them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "absl/status/statusor.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/step/graphs.h"
#include "engine/step/host_tier.h"
#include "engine/step/layout.h"
#include "engine/step/plan.h"
#include "engine/step/spec.h"
#include "engine/step/stages.h"
#include "kernels/backend.h"

namespace kdtree {

// Bytes of device memory.
struct RankMemory {
  size_t weights = 0;
  size_t drafter = 0;
  size_t workspace = 0;  // All the rest that does not grow with the pool.
  size_t page = 0;       // Of both models' KV.
  size_t host_page = 0;  // In host memory: this rank's share of one.

  size_t Total(int pages) const {
    return weights + drafter + workspace + page * pages;
  }
};

// A model without a checkpoint gets random weights.
struct WeightSource {
  const Checkpoint* target = nullptr;
  const Checkpoint* draft = nullptr;
  std::function<absl::Status()> keep_pace;  // See KeepPace.
};

class Rank : public StepRunner {
 public:
  // A step between its drafting and its trees, in device memory.
  struct Draft {
    Streams streams;
    const Cursor* cursors = nullptr;   // By slot.
    Candidates* candidates = nullptr;  // By stream.
  };
  using DraftHook = std::function<void(const Draft&)>;
  // Waits for the hosts of the other ranks.
  using Barrier = std::function<absl::Status()>;

  // What Load will allocate. Reads and allocates nothing. Refuses, by name, a
  // size that the ranks or the kernels cannot take.
  static absl::StatusOr<RankMemory> Measure(const Backend& backend,
                                            const RankSpec& spec);

  // Checks every tensor, loads the weights, warms up and records the graphs.
  // Plans may name pages [0, pages). `backend` serves this rank alone and must
  // outlive it; the checkpoints need not. Collective.
  static absl::StatusOr<std::unique_ptr<Rank>> Load(
      Backend& backend, const RankSpec& spec, const WeightSource& source,
      int pages, const Barrier& barrier = nullptr);

  ~Rank() override;

  // Lets plans name host pages [0, pages).
  absl::Status AddHostTier(int pages);

  void Launch(const StepPlan& plan) override;
  absl::StatusOr<StepResult> Collect() override;
  absl::StatusOr<std::span<const Tree>> AwaitTrees() override;
  void Constrain(const StepMasks& masks) override;
  double step_seconds() const override { return last_.seconds; }
  std::span<const DraftRecord> drafts() const override { return last_.drafts; }
  std::span<const Choice> scores() const override { return last_.scores; }

  // From a masked step's Launch until its Constrain.
  bool awaits_masks() const { return awaits_masks_; }
  std::span<const Tree> trees() const { return trees_; }  // As AwaitTrees.

  // The last layer's routing of the tree rows in the step last collected, valid
  // as long as its result. Any difference between ranks in an earlier layer's
  // output shows in it. Empty for a rank that has the whole model.
  std::span<const Route> last_routes() const { return last_.routes; }

  const RequestState& state() const { return layout_.state; }

  // For tests and benchmarks. Launch calls `hook` in every step that drafts,
  // outside any graph, and it may enqueue work that rewrites the candidates.
  void set_draft_hook(DraftHook hook) { draft_hook_ = std::move(hook); }
  const Layout& layout() const { return layout_; }
  const Workspace& workspace() const { return layout_.workspace; }

 private:
  // The host's end of a step that has been launched.
  struct Flight {
    Buffer plan = {nullptr, nullptr};  // All of these are pinned.
    Buffer result = {nullptr, nullptr};
    Buffer routes = {nullptr, nullptr};
    Buffer masks = {nullptr, nullptr};
    Buffer scores = {nullptr, nullptr};
    size_t route_count = 0;
    size_t score_count = 0;
    Batch batch;
    int streams = 0;
    int capacity = 0;  // Of its PackedResult.
    bool drafted = false;
    Backend::Mark started = 0;
    Backend::Mark done = 0;
  };

  // What a step leaves beside its StepResult. The spans are of its Flight.
  struct Collected {
    double seconds = 0;
    std::span<const DraftRecord> drafts;
    std::span<const Choice> scores;
    std::span<const Route> routes;
  };

  // rank_load.cc
  Rank(Backend& backend, RankSpec spec, Buffer memory, int pages);
  absl::Status AllocatePinned();
  absl::Status LoadModels(const WeightSource& source);
  absl::Status WarmUp();

  // rank.cc
  void Enqueue(const StepPlan& plan, int leading_chunks);
  void Upload(const StepPlan& plan, Flight& flight);
  void DownloadTrees(int streams);
  void Finish(Flight& flight, TokenMasks masks);
  void DownloadRoutes(int tree_rows, Flight& flight);
  void UploadNotes(std::span<const TokenNote> notes);

  Backend& backend_;
  const RankSpec spec_;
  const Buffer memory_;
  const Layout layout_;
  const Stages stages_;
  Graphs draft_graphs_;   // By streams.
  Graphs verify_graphs_;  // By tree rows.
  Graphs plain_graphs_;   // By streams, for a step that does not draft.
  DraftHook draft_hook_;
  std::optional<HostTier> host_tier_;
  std::array<Flight, kStepsInFlight> flights_;
  uint64_t launched_ = 0;
  uint64_t collected_ = 0;
  Collected last_;

  // For the masked step that was launched last.
  bool awaits_masks_ = false;
  Buffer pinned_trees_ = {nullptr, nullptr};
  std::span<const Tree> trees_;
  Backend::Mark trees_copied_ = 0;
};

}  // namespace kdtree
