// Stands in for the back end in a build without CUDA.

#include "kernels/cuda/backend.h"

namespace kdtree {

size_t ForecastGpuScratchBytes(const OpLimits&, int) { return size_t{1} << 30; }

int CountGpus() { return 0; }

std::string GpuKind(int) { return "no GPU"; }

std::string DescribeGpu(int) { return "no GPU"; }

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(
    const CudaOptions& /*options*/) {
  return absl::FailedPreconditionError(
      "this build has no CUDA: install CUDA 13 and run `make build` again, or "
      "pass --device cpu");
}

}  // namespace kdtree
