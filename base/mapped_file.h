#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"

namespace kdtree {

// A regular file, mapped read-only. Its contents keep their address across
// moves, and are read from disk as they are touched.
class MappedFile {
 public:
  // Follows symbolic links. Errors name the file.
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  std::string_view contents() const { return {data_.get(), size()}; }

 private:
  struct Unmap {
    void operator()(char* data) const;
    size_t size;
  };

  size_t size() const { return data_ ? data_.get_deleter().size : 0; }

  std::unique_ptr<char, Unmap> data_;
};

}  // namespace kdtree
