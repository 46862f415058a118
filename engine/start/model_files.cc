#include "engine/start/model_files.h"

#include <spdlog/spdlog.h>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/text/chat_template.h"

namespace kdtree {
namespace {

absl::StatusOr<Tokenizer> LoadTokenizer(const std::filesystem::path& dir,
                                        int vocab_size) {
  absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Load(dir);
  if (tokenizer.ok() && tokenizer->size() > vocab_size) {
    tokenizer = absl::InvalidArgumentError(
        absl::StrCat(dir.string(), ": the tokenizer has ", tokenizer->size(),
                     " tokens, but the model's vocab_size is ", vocab_size));
  }
  if (tokenizer.ok()) return tokenizer;
  return absl::Status(
      tokenizer.status().code(),
      absl::StrCat(tokenizer.status().message(),
                   "; to serve token ids only, pass --skip-tokenizer-init"));
}

absl::StatusOr<std::optional<ChatFormat>> ChooseChatFormat(
    const EngineOptions& options, const Tokenizer& tokenizer) {
  std::optional<ChatFormat> format = options.chat_format;
  if (!format) {
    ASSIGN_OR_RETURN(format, DetectChatFormat(options.model));
  }
  if (!format) {
    spdlog::warn(
        "the checkpoint's chat template is missing or unknown, so chats will "
        "be refused; to serve them, name its format with --chat-format");
  } else if (const absl::Status fits = CheckChatMarkers(*format, tokenizer);
             !fits.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the chat format ", ChatFormatName(*format),
                     " does not fit (--chat-format): ", fits.message()));
  }
  return format;
}

}  // namespace

absl::StatusOr<ModelFiles> OpenModel(const EngineOptions& options) {
  ModelFiles files;
  ASSIGN_OR_RETURN(files.target, LoadTargetConfig(options.model));
  if (!options.draft_model.empty()) {
    ASSIGN_OR_RETURN(files.draft,
                     LoadDraftConfig(options.draft_model, files.target));
  }
  if (!options.skip_tokenizer_init) {
    ASSIGN_OR_RETURN(files.tokenizer,
                     LoadTokenizer(options.model, files.target.vocab_size));
    ASSIGN_OR_RETURN(files.chat_format,
                     ChooseChatFormat(options, *files.tokenizer));
  }
  if (options.load_format == LoadFormat::kDummy) return files;
  ASSIGN_OR_RETURN(files.target_weights, Checkpoint::Open(options.model));
  files.target.quantization.Survey(*files.target_weights,
                                   files.target.tensor_prefix);
  if (files.draft) {
    ASSIGN_OR_RETURN(files.draft_weights,
                     Checkpoint::Open(options.draft_model));
  }
  return files;
}

std::vector<int32_t> EndTokens(const ModelFiles& files) {
  std::vector<int32_t> tokens;
  if (files.tokenizer) tokens = files.tokenizer->end_tokens();
  const std::vector<int32_t>& configured = files.target.eos_token_ids;
  tokens.insert(tokens.end(), configured.begin(), configured.end());
  return tokens;
}

}  // namespace kdtree
