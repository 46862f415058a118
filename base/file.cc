#include "base/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace kdtree {

absl::StatusOr<std::unique_ptr<File>> File::Open(
    const std::filesystem::path& path) {
  // O_NONBLOCK keeps a named pipe from hanging the call.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, path.string());
  std::unique_ptr<File> file(new File(path, descriptor));

  struct stat info = {};
  if (fstat(descriptor, &info) != 0) {
    return absl::ErrnoToStatus(errno, path.string());
  }
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError(path.string() + ": not a regular file");
  }
  file->size_ = info.st_size;
  return file;
}

File::~File() { close(descriptor_); }

absl::Status File::Read(size_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t bytes = pread(descriptor_, out.data(), out.size(), offset);
    if (bytes < 0 && errno == EINTR) continue;
    if (bytes < 0) return absl::ErrnoToStatus(errno, path_.string());
    if (bytes == 0) {
      return absl::DataLossError(
          absl::StrCat(path_.string(), ": has shrunk since it was opened with ",
                       size_, " bytes; is something still writing it?"));
    }
    offset += bytes;
    out = out.subspan(bytes);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ReadString(size_t offset,
                                             size_t bytes) const {
  std::string text(bytes, '\0');
  RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

bool IsListed(const std::filesystem::path& path) {
  struct stat info = {};
  return lstat(path.c_str(), &info) == 0;
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path,
                                         size_t max_bytes) {
  ASSIGN_OR_RETURN(const std::unique_ptr<File> file, File::Open(path));
  if (file->size() > max_bytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        path.string(), ": is over the limit of ", max_bytes, " bytes"));
  }
  ASSIGN_OR_RETURN(const std::string text, file->ReadString(0, file->size()));
  return std::string(absl::StripPrefix(text, kByteOrderMark));
}

void RaiseOpenFileLimit() {
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace kdtree
