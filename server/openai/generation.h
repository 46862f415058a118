#pragma once

#include <memory>

#include "absl/status/status.h"
#include "server/http/exchange.h"
#include "server/openai/requests.h"
#include "server/request/intake.h"

namespace kdtree {

// Submits a request for each choice of `asked`, and answers on `exchange`. If
// one choice fails, so do all. If any prompt is refused, this returns why, with
// nothing submitted or sent.
absl::Status StartGeneration(Completion asked, Intake& intake,
                             std::shared_ptr<HttpExchange> exchange);

}  // namespace kdtree
