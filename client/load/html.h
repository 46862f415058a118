#pragma once

#include <string>

#include "kdtree/v1/load.pb.h"

namespace kdtree::load {

// One page with tables and plots, which runs no script and fetches nothing.
// `saved` is the run that `run` replays, or is empty.
std::string HtmlReport(const Run& run, const Run& saved);

}  // namespace kdtree::load
