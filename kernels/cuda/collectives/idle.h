#pragma once

#include "kernels/cuda/queue.h"

namespace kdtree::cuda {

// Enqueues a grid that does nothing for that long.
void Idle(Queue& queue, const Grid& grid, double microseconds);

}  // namespace kdtree::cuda
