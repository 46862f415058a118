// The engine as a front end sees it: token ids in, deltas out, no transport.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "engine/options.h"
#include "engine/request.h"

namespace kdtree {

class GrammarCompiler;
class Tokenizer;

struct ModelInfo {
  int vocab_size = 0;
  int max_model_len = 0;  // Prompt plus output; one request this long fits.
  int max_num_seqs = 0;
  int64_t kv_cache_tokens = 0;
  std::string device;  // "cpu", or the GPU's name.
  int ranks = 1;
  Speculation speculation;
  Sampling default_sampling;  // The checkpoint's; its seed means nothing.
  std::optional<ChatFormat> chat_format;  // Empty if there can be no chat.
  std::chrono::seconds step_timeout{60};
};

struct EngineLoad {
  int waiting_requests = 0;
  int running_requests = 0;
  int64_t free_kv_tokens = 0;
  int64_t steps = 0;  // These two count from the start.
  int64_t preemptions = 0;
};

struct StepReport {
  double seconds = 0;  // On the device.
  int prompt_tokens = 0;
  int streams = 0;
  int drafts = 0;             // Streams with a tree of more than the root.
  int draft_rows = 0;         // Rows for those trees, without the roots.
  std::vector<int> accepted;  // How many drafts got to each depth, from 1.
};

// Owns the model and the scheduler's thread. Every method is thread-safe, and
// none waits for a step.
class Engine {
 public:
  // Loads the model and warms it up, logging progress. An error names the
  // file, tensor or flag at fault. All ranks are in this process; for several
  // GPUs see Lead, in engine/start/start.h.
  static absl::StatusOr<std::unique_ptr<Engine>> Start(
      const EngineOptions& options);

  // Ends every open request with Unavailable.
  virtual ~Engine() = default;

  virtual const ModelInfo& info() const = 0;

  // Both are null with `skip_tokenizer_init`.
  virtual const Tokenizer* tokenizer() const = 0;
  virtual GrammarCompiler* grammars() const { return nullptr; }

  // REQUIRES: `request` has passed the validator.
  virtual RequestId Submit(Request request,
                           std::shared_ptr<Listener> listener) = 0;

  // Ends the request with `why` and frees all it holds. Does nothing if it has
  // already ended.
  virtual void Cancel(RequestId id, absl::Status why) = 0;

  virtual EngineLoad load() const = 0;

  // Has the scheduler's thread call `watcher` after each step. It must not
  // block. REQUIRES: nothing has been submitted.
  virtual void WatchSteps(std::function<void(const StepReport&)> watcher) = 0;

  // Not OK once a step has failed; from then on every request gets this error.
  virtual absl::Status health() const = 0;
};

}  // namespace kdtree
