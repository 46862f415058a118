// Sends the requests of one level, and times them.
#pragma once

#include "client/load/endpoint.h"
#include "client/load/summary.h"
#include "kdtree/v1/load.pb.h"

namespace kdtree::load {

// Plays `load`, with progress on standard error, and returns a sample for each
// request, by conversation and turn. A request that fails ends its
// conversation. Where `saved` has an answer, that one joins the history instead
// of the server's own, so that both runs ask the same. Nothing that an earlier
// call left in the server's prefix cache is used.
Samples Drive(Endpoint& endpoint, const Workload& workload, const Load& load,
              const Samples& saved);

}  // namespace kdtree::load
