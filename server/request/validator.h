// The one gate in front of the engine, for every transport. A refusal is
// InvalidArgument, and its message starts with the name of the field at fault.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "engine/request.h"
#include "engine/text/chat.h"
#include "server/request/client_request.h"

namespace kdtree {

// In each refusal of a request that does not fit the context. Agents look for
// these words, and then shorten their history.
inline constexpr char kContextLengthWords[] = "maximum context length";

// Checks `asked`, tokenises its prompt and fills its gaps. A sound request gets
// ResourceExhausted if too many are waiting already.
absl::StatusOr<Request> Validate(ClientRequest asked, const Engine& engine);

// For the requests whose answers go out together, if there are several.
absl::Status CheckPromptLogprobs(std::span<const Request> requests);

absl::StatusOr<std::vector<int32_t>> TokenizePrompt(std::string_view prompt,
                                                    const Engine& engine);

absl::StatusOr<std::vector<int32_t>> TokenizeChat(Chat chat,
                                                  const Engine& engine);

absl::StatusOr<std::string> DetokenizeIds(std::span<const int32_t> token_ids,
                                          const Engine& engine);

}  // namespace kdtree
