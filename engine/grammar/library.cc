#include "engine/grammar/library.h"

#include <dlpack/dlpack.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

namespace kdtree {
namespace {

constexpr int kCompilerThreads = 2;
constexpr int64_t kRuleCacheBytes = int64_t{256} << 20;

// The messages can quote a whole schema.
constexpr size_t kMaxMessageBytes = 200;

thread_local std::string first_warning;

absl::Status ToStatus(const std::exception& error) {
  return absl::InvalidArgumentError(error.what());
}

std::string Printable(const std::string& message) {
  std::string text = message.substr(0, kMaxMessageBytes);
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c > '~'; }, ' ');
  return text;
}

// The library takes a token with no bytes for special, and never allows it.
xgrammar::TokenizerInfo Describe(const Tokenizer& tokenizer, int vocab_size) {
  std::vector<std::string> tokens(tokenizer.size());
  for (int token = 0; token < tokenizer.size(); ++token) {
    if (!tokenizer.IsSpecial(token)) tokens[token] = tokenizer.Bytes(token);
  }
  return {tokens, xgrammar::VocabType::RAW, vocab_size,
          /*stop_token_ids=*/std::vector<int32_t>()};
}

}  // namespace

struct Grammar {
  xgrammar::CompiledGrammar compiled;
};

struct EbnfCompiler::Library : xgrammar::GrammarCompiler {
  using GrammarCompiler::GrammarCompiler;
};

struct Matcher::Library : xgrammar::GrammarMatcher {
  using GrammarMatcher::GrammarMatcher;
};

size_t SizeInBytes(const Grammar& grammar) {
  return grammar.compiled.MemorySizeBytes();
}

absl::StatusOr<Translation> SchemaToEbnf(const std::string& schema) try {
  first_warning.clear();
  std::string ebnf = xgrammar::Grammar::FromJSONSchema(schema).ToString();
  return Translation{std::move(ebnf), first_warning};
} catch (const std::exception& error) {
  return ToStatus(error);
}

bool CanCompile(const std::string& ebnf) try {
  const xgrammar::TokenizerInfo vocabulary(std::vector<std::string>{"a"});
  xgrammar::GrammarCompiler(vocabulary, /*max_threads=*/1).CompileGrammar(ebnf);
  return true;
} catch (const std::exception&) {
  return false;
}

EbnfCompiler::EbnfCompiler(const Tokenizer& tokenizer, int vocab_size)
    : library_(std::make_unique<Library>(
          Describe(tokenizer, vocab_size), kCompilerThreads,
          /*cache_enabled=*/true, kRuleCacheBytes)) {}

EbnfCompiler::~EbnfCompiler() = default;

absl::StatusOr<GrammarPtr> EbnfCompiler::Compile(const std::string& ebnf) const
    try {
  return std::make_shared<const Grammar>(
      Grammar{library_->CompileGrammar(ebnf)});
} catch (const std::exception& error) {
  return ToStatus(error);
}

Matcher::Matcher(const Grammar& grammar)
    : library_(std::make_unique<Library>(
          grammar.compiled, /*override_stop_tokens=*/std::nullopt,
          /*terminate_without_stop_token=*/true)) {}

Matcher::~Matcher() = default;

bool Matcher::Push(int32_t token) try {
  return library_->AcceptToken(token);
} catch (const std::exception&) {
  return false;
}

void Matcher::Pop() { library_->Rollback(1); }

bool Matcher::complete() const { return library_->IsCompleted(); }

void Matcher::Fill(std::span<uint32_t> mask) try {
  int64_t words = std::ssize(mask);
  DLTensor tensor = {.data = mask.data(),
                     .device = {kDLCPU, 0},
                     .ndim = 1,
                     .dtype = {kDLInt, /*bits=*/32, /*lanes=*/1},
                     .shape = &words};
  library_->FillNextTokenBitmask(&tensor);
} catch (const std::exception&) {
  std::ranges::fill(mask, 0);
}

}  // namespace kdtree

// The library is built to leave these two to us. Its own would print what
// clients sent, and hide its warnings from the caller.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw std::runtime_error(kdtree::Printable(message));
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  if (kdtree::first_warning.empty()) {
    kdtree::first_warning = kdtree::Printable(message);
  }
}

}  // namespace xgrammar
