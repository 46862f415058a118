#include "engine/text/chat_format.h"

#include <openssl/sha.h>

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/mapped_file.h"
#include "base/settings.h"
#include "base/status.h"

namespace kdtree {
namespace {

struct KnownFormat {
  ChatFormat format;
  std::string_view name;
  std::string_view template_sha256;
};

constexpr KnownFormat kFormats[] = {
    {ChatFormat::kK2Instruct, "kimi-k2-instruct",
     "39e8c195b474c1a4148046f41fedd177b2ff8f420fa376e52fcdddb829e8f0c5"},
    // K2-Instruct-0905's, which differs in the indentation of one tag.
    {ChatFormat::kK2Instruct, "kimi-k2-instruct",
     "00938c355ca7195fd4f9c923e93af063846d4d5005e06999274f8db57b65bb0b"},
    {ChatFormat::kK2Thinking, "kimi-k2-thinking",
     "07a791b8563c5159054394745049c8e487986ecb34aaab77727e1b158bbe6a5c"},
    {ChatFormat::kK25, "kimi-k2.5",
     "7c91e4b3578b518bfb388d2e3dc645daf0fbf843656e887db75d12891e0030ff"},
    {ChatFormat::kK26, "kimi-k2.6",
     "8bf859698fd4781c0e1e1c63ce74422aab27e53ccc5f47116317c64cda06132f"},
    {ChatFormat::kK27Code, "kimi-k2.7-code",
     "8d21200dff7e85beaf51c8b110952e039ffd0779f615d64d63293d74773360f9"},
};

std::optional<ChatFormat> FindBy(std::string_view KnownFormat::*field,
                                 std::string_view value) {
  const KnownFormat* known = std::ranges::find(kFormats, value, field);
  if (known == std::end(kFormats)) return std::nullopt;
  return known->format;
}

// An editor or Git may have added a byte-order mark, CRLFs or a last newline.
std::optional<ChatFormat> FormatOfTemplate(absl::string_view saved) {
  const std::string text =
      absl::StrReplaceAll(absl::StripTrailingAsciiWhitespace(
                              absl::StripPrefix(saved, kByteOrderMark)),
                          {{"\r\n", "\n"}});
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return FindBy(&KnownFormat::template_sha256, absl::BytesToHexString(digest));
}

}  // namespace

std::map<std::string, ChatFormat> ChatFormatsByName() {
  std::map<std::string, ChatFormat> formats;
  for (const KnownFormat& known : kFormats) {
    formats.emplace(known.name, known.format);
  }
  return formats;
}

std::string ChatFormatName(ChatFormat format) {
  return std::string(
      std::ranges::find(kFormats, format, &KnownFormat::format)->name);
}

absl::StatusOr<std::optional<ChatFormat>> DetectChatFormat(
    const std::filesystem::path& dir) {
  ASSIGN_OR_RETURN(const Settings config,
                   Settings::Read(dir / "tokenizer_config.json"));
  std::optional<ChatFormat> format;
  if (config.Has("chat_format")) {
    format = FindBy(&KnownFormat::name, config.String("chat_format"));
    if (!format) {
      config.Refuse("chat_format", "must be a value that --chat-format takes");
    }
  } else if (const auto path = dir / "chat_template.jinja"; IsListed(path)) {
    ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
    format = FormatOfTemplate({file.contents().data(), file.contents().size()});
  } else if (config.Has("chat_template")) {
    format = FormatOfTemplate(config.String("chat_template"));
  }
  RETURN_IF_ERROR(config.status());
  return format;
}

}  // namespace kdtree
