// Byte-pair encoding, from a tiktoken.model file or a list of merges.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

namespace kdtree {

// A token's id is its rank, and a lower rank is merged sooner.
class BytePairEncoder {
 public:
  // Reads lines of "base64(bytes) rank". The ranks must be 0 to n - 1, in any
  // order, and every byte must be a token.
  static absl::StatusOr<BytePairEncoder> Load(
      const std::filesystem::path& path);

  // Only these pairs are merged. They must make tokens of rising ids, as
  // training leaves them. An empty token is an id that no text has.
  using Pair = std::pair<std::string, std::string>;
  static absl::StatusOr<BytePairEncoder> FromMerges(
      std::vector<std::string> tokens, const std::vector<Pair>& merges);

  // Appends the tokens of `piece`, in O(n log n) time.
  void Encode(std::string_view piece, std::vector<int32_t>& out) const;

  std::string_view Bytes(int32_t rank) const { return tokens_[rank]; }
  int size() const { return static_cast<int>(tokens_.size()); }

 private:
  static constexpr int32_t kNoRank = -1;

  int32_t Rank(std::string_view bytes) const;
  int32_t PairRank(std::string_view bytes, int left_size) const;
  absl::Status CheckEveryByte() const;
  void Merge(std::string_view piece, std::vector<int32_t>& out) const;

  std::vector<std::string> tokens_;
  absl::flat_hash_map<std::string, int32_t> ranks_;
  // By token, the size of its merge's left part. Empty if any cut will do.
  std::vector<int> left_sizes_;
};

}  // namespace kdtree
