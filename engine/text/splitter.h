// How tokenizers divide text before they merge bytes.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

struct pcre2_real_code_8;

namespace kdtree {

// Kimi's way is this function and the next.
//
// Cuts text into the parts that are encoded separately: every 400,000 code
// points, and wherever a run of white space, or of anything else, would pass
// 25,000. Fails if `text` is not UTF-8.
absl::StatusOr<std::vector<std::string_view>> CutIntoParts(
    std::string_view text);

// Calls `visit` on each piece (a word, a number, a run of punctuation or of
// white space) in turn. No token spans two pieces. Thread-safe.
// REQUIRES: `part` is valid UTF-8.
absl::Status ForEachPiece(std::string_view part,
                          absl::FunctionRef<void(std::string_view)> visit);

// Divides text by each pattern in turn, into its matches and what lies between.
class PatternSplitter {
 public:
  static absl::StatusOr<PatternSplitter> Compile(
      const std::vector<std::string>& patterns);

  // As the function above.
  absl::Status ForEachPiece(
      std::string_view text,
      absl::FunctionRef<void(std::string_view)> visit) const;

 private:
  std::vector<std::shared_ptr<const pcre2_real_code_8>> patterns_;
};

}  // namespace kdtree
