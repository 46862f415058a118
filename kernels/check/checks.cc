#include "kernels/check/checks.h"

namespace kdtree::check {

Checks AllChecks() {
  Checks all;
  for (const Checks& part :
       {DenseChecks(), MlaChecks(), PromptChecks(), MoeChecks(), DraftChecks(),
        SampleChecks(), TreeChecks(), StepChecks()}) {
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

}  // namespace kdtree::check
