// Where everything lies in one rank's device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "engine/model/activations.h"
#include "engine/model/dflash.h"
#include "engine/model/kimi.h"
#include "engine/model/manifest.h"
#include "engine/step/spec.h"
#include "kernels/backend.h"

namespace kdtree {

// What one step leaves for the next.
struct RequestState {
  KvPool target_kv;
  KvPool draft_kv;  // No layers without a drafter.
  int first_scratch_cell = 0;
  PageTable page_table;
  Cursor* cursors = nullptr;  // By slot.
  TokenStates token_states;
};

// What a step writes before it reads.
struct Workspace {
  Row* rows = nullptr;
  std::byte* plan = nullptr;         // A PackedPlan.
  Candidates* candidates = nullptr;  // By stream.
  Tree* trees = nullptr;             // By stream.
  int32_t* first_rows = nullptr;     // By stream.
  Choice* choices = nullptr;         // By tree row.
  std::byte* result = nullptr;       // A PackedResult.
  Activations activations;
  uint32_t* masks = nullptr;   // [tree rows, Layout::mask_words].
  Row* scored_rows = nullptr;  // As many as tree rows. See ScorePrompts.
  Stream* scored_stream = nullptr;
  size_t bytes = 0;  // Of all the above, which start at `rows`.
};

struct Layout {
  // Lays a rank out from `memory`, touching none of it. With null, only the
  // sizes are of use. REQUIRES: both models can be split as `spec` says.
  static Layout At(std::byte* memory, const Backend& backend,
                   const RankSpec& spec, int pages);

  // For a half whose rows begin at `row`. It shares the arrays that hold
  // nothing from one turn to the next.
  Activations ActivationsFrom(int row, size_t real_size) const;

  KimiWeights kimi;
  Manifest kimi_manifest;
  std::optional<DflashWeights> dflash;
  Manifest dflash_manifest;
  std::vector<Tap> taps;  // By layer of Kimi; none without a drafter.
  OpLimits op_limits;
  WordRange mask_words;  // For this rank's slice of the vocabulary.
  RequestState state;
  Workspace workspace;
  size_t bytes = 0;
};

}  // namespace kdtree
