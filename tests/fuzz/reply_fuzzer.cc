// The input is a byte of options, then what a model writes, in which the bytes
// 0 to 7 stand for markers. Each delta is UTF-8, and the deltas, joined, equal
// the answer that is read in one piece.
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/check.h"
#include "engine/text/reply_parser.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/text/small_vocabulary.h"

namespace kdtree {
namespace {

constexpr std::string_view kMarkers[] = {
    marker::kThink, marker::kThinkEnd,  marker::kSection, marker::kSectionEnd,
    marker::kCall,  marker::kArguments, marker::kCallEnd, marker::kUser};

std::optional<ReplyOptions> Options(uint8_t bits) {
  if (bits & 1) return std::nullopt;
  return ReplyOptions{.starts_in_reasoning = (bits & 2) != 0,
                      .first_call_number = bits & 4,
                      .max_tool_calls = bits & 8
                                            ? bits >> 4 & 3
                                            : std::numeric_limits<int>::max()};
}

void Join(const Delta& delta, Delta& answer) {
  CHECK(IsUtf8(delta.text) && IsUtf8(delta.reasoning));
  answer.text += delta.text;
  answer.reasoning += delta.reasoning;
  for (const ToolCallDelta& piece : delta.tool_calls) {
    CHECK(IsUtf8(piece.id) && IsUtf8(piece.name) && IsUtf8(piece.arguments));
    const bool opens = !piece.id.empty();
    CHECK(piece.index == std::ssize(answer.tool_calls) - (opens ? 0 : 1));
    if (opens) {
      answer.tool_calls.push_back(piece);
    } else {
      answer.tool_calls.back().arguments += piece.arguments;
    }
  }
}

Delta Read(std::string_view output, std::optional<ReplyOptions> options,
           bool streamed) {
  ReplyParser parser(ByteTokenizer(), {"END!", "ND?", "aab", "é€"}, options);
  Delta answer;
  Delta delta;
  for (const uint8_t byte : output) {
    const int32_t token = byte < std::size(kMarkers)
                              ? *ByteTokenizer().FindSpecial(kMarkers[byte])
                              : byte;
    if (parser.Push(token, delta)) break;
    if (streamed) Join(std::exchange(delta, {}), answer);
  }
  parser.Flush(delta);
  Join(delta, answer);
  return answer;
}

}  // namespace

void Fuzz(std::string_view input) {
  if (input.empty()) return;
  const std::optional<ReplyOptions> options = Options(input[0]);
  const Delta whole = Read(input.substr(1), options, /*streamed=*/false);
  const Delta joined = Read(input.substr(1), options, /*streamed=*/true);
  CHECK(joined.text == whole.text && joined.reasoning == whole.reasoning);
  CHECK(joined.tool_calls.size() == whole.tool_calls.size());
  CHECK(std::ssize(whole.tool_calls) <=
        (options ? options->max_tool_calls : 0));
  for (size_t i = 0; i < whole.tool_calls.size(); ++i) {
    CHECK(joined.tool_calls[i].id == whole.tool_calls[i].id);
    CHECK(joined.tool_calls[i].arguments == whole.tool_calls[i].arguments);
    for (size_t earlier = 0; earlier < i; ++earlier) {
      CHECK(whole.tool_calls[earlier].id != whole.tool_calls[i].id);
    }
  }
}

}  // namespace kdtree
