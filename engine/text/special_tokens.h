// The tokens that are not made by merging bytes, such as "<|im_end|>".
#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

namespace kdtree {

class Settings;

// The "content" of an added token, checked.
std::string ReadSpelling(const Settings& token);

class SpecialTokens {
 public:
  struct Occurrence {
    size_t offset = 0;
    int32_t token = 0;
  };

  using Spellings = std::map<int32_t, std::string>;

  // Kimi's 256, from `first_token` on. Those that the tokenizer_config.json
  // does not name are spelled "<|reserved_token_ID|>".
  static Spellings ReadReserved(const Settings& config, int32_t first_token);

  // `config` is a tokenizer_config.json.
  static absl::StatusOr<SpecialTokens> Make(Spellings spellings,
                                            const Settings& config);

  const Spellings& spellings() const { return spellings_; }

  std::optional<int32_t> Find(std::string_view spelling) const;

  // The leftmost spelling in `text`; the longest, if several start there.
  std::optional<Occurrence> FindFirstIn(std::string_view text) const;

  std::optional<int32_t> begin_token() const { return begin_token_; }
  const std::vector<int32_t>& end_tokens() const { return end_tokens_; }

 private:
  int32_t FindNamed(const Settings& config, const char* key) const;

  Spellings spellings_;
  std::optional<int32_t> begin_token_;
  absl::flat_hash_map<std::string, int32_t> tokens_;
  std::vector<int32_t> end_tokens_;
  // What the spellings start with and how long they are, to search quickly.
  std::bitset<256> first_bytes_;
  std::set<size_t, std::greater<>> sizes_;
};

}  // namespace kdtree
