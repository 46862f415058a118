#include "engine/grammar/token_classes.h"

#include <string_view>

#include "engine/text/chat_markers.h"
#include "kernels/types.h"

namespace kdtree {

TokenClasses::TokenClasses(const Tokenizer& tokenizer, int vocab_size)
    : tokenizer(tokenizer),
      ordinary(CeilDiv(vocab_size, 32)),
      blank(ordinary.size()),
      end_tokens(tokenizer.end_tokens()),
      think(tokenizer.FindSpecial(marker::kThink)),
      think_end(tokenizer.FindSpecial(marker::kThinkEnd)),
      section(tokenizer.FindSpecial(marker::kSection)),
      section_end(tokenizer.FindSpecial(marker::kSectionEnd)),
      call(tokenizer.FindSpecial(marker::kCall)),
      arguments(tokenizer.FindSpecial(marker::kArguments)),
      call_end(tokenizer.FindSpecial(marker::kCallEnd)) {
  for (int32_t token = 0; token < tokenizer.size(); ++token) {
    if (tokenizer.IsSpecial(token)) continue;
    AddToken(ordinary, token);
    const std::string_view bytes = tokenizer.Bytes(token);
    if (bytes.find_first_not_of(" \t\r\n") == bytes.npos)
      AddToken(blank, token);
  }
}

}  // namespace kdtree
