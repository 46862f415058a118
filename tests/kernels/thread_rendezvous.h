#pragma once

#include <memory>
#include <vector>

#include "kernels/rendezvous.h"

namespace kdtree {

// One Rendezvous for each rank, by rank, where ranks are threads.
std::vector<std::unique_ptr<Rendezvous>> MakeThreadRendezvous(int ranks);

}  // namespace kdtree
