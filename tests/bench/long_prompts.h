// Long prompts through the scheduler, with a drafter and both tiers of the
// cache. The settings are the defaults for a card of 96 GB, except that the
// drafter proposes chains.
#pragma once

#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

struct LongPromptOptions {
  int tokens = 131072;
  int streams = 8;  // That are open meanwhile.
  int layers = 61;
};

// The time to the prompt's first token, the longest that a stream waits for a
// token meanwhile, and the device memory that is in use afterwards.
Results LongPrompt(Backend& backend, const LongPromptOptions& options);

struct ConversationOptions {
  int tokens = 100000;
  int turn = 500;
  int layers = 61;
};

// The time to the first token of a new turn, and an open stream's longest wait
// before, during and just after that. The rows are: cold, cached, from the
// host's tier, and from there with a turn of one token, which is copying alone.
Results Conversation(Backend& backend, const ConversationOptions& options);

}  // namespace kdtree
