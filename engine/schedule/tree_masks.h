#pragma once

#include <span>

#include "engine/grammar/guide.h"
#include "engine/step/masks.h"
#include "kernels/batch.h"

namespace kdtree {

// The masks of a step's tree rows. Both arguments are by stream. A free stream
// has a null guide, and any other's stands at the root. With no trees, each
// stream has only its root.
StepMasks MaskTrees(std::span<Guide* const> guides, std::span<const Tree> trees,
                    int vocab_size);

}  // namespace kdtree
