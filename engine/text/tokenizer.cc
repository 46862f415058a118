#include "engine/text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "base/file.h"
#include "base/settings.h"
#include "base/status.h"
#include "engine/text/byte_pair_encoder.h"
#include "engine/text/special_tokens.h"
#include "engine/text/splitter.h"
#include "engine/text/tokenizer_json.h"
#include "engine/text/utf8.h"

namespace kdtree {

struct Tokenizer::Tables {
  BytePairEncoder ordinary;
  SpecialTokens special;
  std::optional<PatternSplitter> splitter;  // Unset for Kimi's way.
};

Tokenizer::Tokenizer(std::shared_ptr<const Tables> tables)
    : tables_(std::move(tables)) {}

absl::StatusOr<Tokenizer> Tokenizer::Load(const std::filesystem::path& dir) {
  auto tables = std::make_shared<Tables>();
  const auto ranks = dir / "tiktoken.model";
  const auto json = dir / "tokenizer.json";
  SpecialTokens::Spellings spellings;
  if (IsListed(json) && !IsListed(ranks)) {
    ASSIGN_OR_RETURN(TokenizerJson file, ReadTokenizerJson(json));
    tables->ordinary = std::move(file.encoder);
    tables->splitter = std::move(file.splitter);
    spellings = std::move(file.added_tokens);
  } else {
    ASSIGN_OR_RETURN(tables->ordinary, BytePairEncoder::Load(ranks));
  }
  ASSIGN_OR_RETURN(const Settings config,
                   Settings::Read(dir / "tokenizer_config.json"));
  if (!tables->splitter) {
    spellings = SpecialTokens::ReadReserved(config, tables->ordinary.size());
  }
  ASSIGN_OR_RETURN(tables->special,
                   SpecialTokens::Make(std::move(spellings), config));
  return Tokenizer(std::move(tables));
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text,
                                                       Markers markers) const {
  std::vector<int32_t> tokens;
  const auto encode_piece = [&](std::string_view piece) {
    tables_->ordinary.Encode(piece, tokens);
  };
  const auto encode = [&](std::string_view part) {
    return tables_->splitter
               ? tables_->splitter->ForEachPiece(part, encode_piece)
               : ForEachPiece(part, encode_piece);
  };
  ASSIGN_OR_RETURN(std::vector<std::string_view> parts, CutIntoParts(text));
  if (tables_->splitter) parts = {text};  // Only Kimi's cuts long texts.
  for (std::string_view part : parts) {
    while (markers == Markers::kParse) {
      const auto marker = tables_->special.FindFirstIn(part);
      if (!marker) break;
      RETURN_IF_ERROR(encode(part.substr(0, marker->offset)));
      tokens.push_back(marker->token);
      part.remove_prefix(marker->offset + Bytes(marker->token).size());
    }
    RETURN_IF_ERROR(encode(part));
  }
  return tokens;
}

std::string Tokenizer::Decode(std::span<const int32_t> tokens) const {
  std::string text;
  Utf8Decoder decoder;
  for (int32_t token : tokens) decoder.Push(Bytes(token), text);
  decoder.Flush(text);
  return text;
}

std::string_view Tokenizer::Bytes(int32_t token) const {
  if (!IsSpecial(token)) return token < 0 ? "" : tables_->ordinary.Bytes(token);
  const auto found = tables_->special.spellings().find(token);
  if (found == tables_->special.spellings().end()) return "";
  return found->second;
}

int Tokenizer::size() const {
  const SpecialTokens::Spellings& special = tables_->special.spellings();
  return std::max(tables_->ordinary.size(),
                  special.empty() ? 0 : special.rbegin()->first + 1);
}

std::optional<int32_t> Tokenizer::begin_token() const {
  return tables_->special.begin_token();
}

std::vector<int32_t> Tokenizer::end_tokens() const {
  return tables_->special.end_tokens();
}

bool Tokenizer::IsSpecial(int32_t token) const {
  return token >= tables_->ordinary.size() ||
         (token >= 0 && tables_->ordinary.Bytes(token).empty());
}

std::optional<int32_t> Tokenizer::FindSpecial(std::string_view spelling) const {
  return tables_->special.Find(spelling);
}

}  // namespace kdtree
