// kdtree-tokenize-bench CHECKPOINT_DIR < TEXT: prints the least processor time
// of five encodings, in seconds, and then the ids. See tokenize_beside.py.

#include <algorithm>
#include <ctime>
#include <iostream>
#include <iterator>
#include <limits>
#include <string>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "engine/text/tokenizer.h"

namespace kdtree {
namespace {

absl::Status Run(const char* dir) {
  ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Load(dir));
  const std::string text(std::istreambuf_iterator<char>(std::cin), {});
  std::vector<int32_t> ids;
  std::clock_t least = std::numeric_limits<std::clock_t>::max();
  for (int run = 0; run < 5; ++run) {
    const std::clock_t start = std::clock();
    ASSIGN_OR_RETURN(ids, tokenizer.Encode(text, Markers::kAsText));
    least = std::min(least, std::clock() - start);
  }
  std::cout << static_cast<double>(least) / CLOCKS_PER_SEC << '\n'
            << absl::StrJoin(ids, " ") << '\n';
  return absl::OkStatus();
}

}  // namespace
}  // namespace kdtree

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 2 ? kdtree::Run(argv[1])
                : absl::InvalidArgumentError("give one checkpoint folder");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
