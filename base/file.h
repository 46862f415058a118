#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace kdtree {

// A regular file, open for reading. Errors name it. Thread-safe.
class File {
 public:
  // Follows symbolic links.
  static absl::StatusOr<std::unique_ptr<File>> Open(
      const std::filesystem::path& path);

  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  size_t size() const { return size_; }  // When it was opened.

  // Fills all of `out`, or fails.
  absl::Status Read(size_t offset, std::span<std::byte> out) const;
  absl::StatusOr<std::string> ReadString(size_t offset, size_t bytes) const;

 private:
  File(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_;
  size_t size_ = 0;
};

// Whether an optional file is meant to be there. A dangling link counts, so
// that opening it fails by name instead of passing for an absent file.
bool IsListed(const std::filesystem::path& path);

// In UTF-8. Editors put it at the start of a text file.
inline constexpr char kByteOrderMark[] = "\xEF\xBB\xBF";

// All of a small file, without its byte-order mark.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path,
                                         size_t max_bytes);

// The usual soft limit is 1,024 open files, sockets included. This lifts it as
// far as the process may.
void RaiseOpenFileLimit();

}  // namespace kdtree
