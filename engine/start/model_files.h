#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/config.h"
#include "engine/options.h"
#include "engine/text/tokenizer.h"

namespace kdtree {

// The folders' contents, checked, with no weight read yet.
struct ModelFiles {
  TargetConfig target;
  std::optional<DraftConfig> draft;
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatFormat> chat_format;
  std::optional<Checkpoint> target_weights;
  std::optional<Checkpoint> draft_weights;
};

absl::StatusOr<ModelFiles> OpenModel(const EngineOptions& options);

// Configs and the tokenizer disagree on what ends a turn, so all of them count.
std::vector<int32_t> EndTokens(const ModelFiles& files);

}  // namespace kdtree
