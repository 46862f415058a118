#include <filesystem>
#include <system_error>

#include "kernels/cuda/backend.h"

namespace kdtree {

bool HasNvidiaDriver() {
  std::error_code error;
  // After a boot the file can be missing until CUDA is first used.
  return std::filesystem::exists("/dev/nvidiactl", error) || CountGpus() > 0;
}

}  // namespace kdtree
