// The launchers of the ops that prepare weights.
#pragma once

#include "kernels/cuda/queue.h"
#include "kernels/ops.h"

namespace kdtree::cuda {

void PackExperts(Queue& queue, const PackExpertsParams& params);
void FillRandom(Queue& queue, const FillRandomParams& params);

}  // namespace kdtree::cuda
