#include "base/mapped_file.h"

#include <sys/mman.h>

#include <cerrno>

#include "base/file.h"
#include "base/status.h"

namespace kdtree {

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const auto opened, File::Open(path));
  MappedFile file;
  const size_t size = opened->size();
  if (size == 0) return file;
  void* data =
      mmap(nullptr, size, PROT_READ, MAP_PRIVATE, opened->descriptor(), 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, path.string());
  file.data_ = {static_cast<char*>(data), Unmap{size}};
  return file;
}

void MappedFile::Unmap::operator()(char* data) const { munmap(data, size); }

}  // namespace kdtree
