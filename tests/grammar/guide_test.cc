#include "engine/grammar/guide.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "engine/grammar/compiler.h"
#include "engine/schedule/tree_masks.h"
#include "tests/testing.h"
#include "tests/text/small_vocabulary.h"

namespace kdtree {
namespace {

using enum Constraint::Reasoning;
using Kind = GrammarSource::Kind;

constexpr int kVocabSize = 512;
constexpr char kSection[] = "<|tool_calls_section_begin|>";
constexpr char kCallOfF[] =
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
    "<|tool_call_argument_begin|>";

// The tools are f, of an x, and "g:1", of nothing.
struct Form {
  Constraint::Reasoning reasoning = kNone;
  const char* answer = nullptr;
  bool tools = false;
  bool must_call = false;
};

Guide GuideAfter(const Form& form, const std::string& text = "") {
  static GrammarCompiler compiler(ByteTokenizer(), kVocabSize);
  const auto compile = [](const GrammarSource& source) {
    return compiler.Compile(source).value();
  };
  Constraint constraint = {.tokens = compiler.tokens(),
                           .reasoning = form.reasoning,
                           .must_call = form.must_call};
  if (form.answer) constraint.answer = compile({Kind::kSchema, form.answer});
  if (form.tools) {
    const std::string names[] = {"f", "g:1"};
    constraint.call_id = compile(GrammarSource::CallIds(names));
    constraint.arguments = {
        {"f", compile({Kind::kSchema, R"({"required": ["x"]})"})},
        {"g:1", compile({Kind::kSchema, R"({"const": {}})"})}};
  }
  Guide guide(std::make_shared<Constraint>(constraint));
  const auto tokens = ByteTokenizer().Encode(text, Markers::kParse).value();
  for (const int32_t token : tokens) EXPECT_TRUE(guide.Push(token)) << text;
  return guide;
}

std::vector<uint32_t> MaskAt(Guide& guide) {
  std::vector<uint32_t> mask;
  guide.ForEachMask({}, [&](int, std::span<const uint32_t> bits) {
    mask.assign(bits.begin(), bits.end());
  });
  return mask;
}

// The tokens that may come next, spelled end to end. "*" stands for all bytes.
std::string Next(const Form& form, const std::string& text = "") {
  Guide guide = GuideAfter(form, text);
  const std::vector<uint32_t> mask = MaskAt(guide);
  std::string next;
  for (int token = 0; token < std::ssize(mask) * 32; ++token) {
    if (HasToken(mask, token)) next += ByteTokenizer().Bytes(token);
    if (token == 255 && next.size() == 256) next = "*";
  }
  return next;
}

constexpr char kTrue[] = R"({"const": true})";

TEST(GuideTest, JsonStartsAfterReasoningAndTheTurnEndsOnlyAfterIt) {
  EXPECT_EQ(Next({kBegun, kTrue}, "Hm"), "*</think>");
  EXPECT_EQ(Next({kBegun, kTrue}, "Hm</think>"), "t");
  EXPECT_EQ(Next({kBegun, kTrue}, "Hm</think>true"), "<|im_end|>");
  EXPECT_EQ(Next({kMayBegin, kTrue}), "t<think>");
  EXPECT_EQ(Next({kMayBegin, kTrue}, "t"), "r");
  EXPECT_EQ(Next({kMayBegin, kTrue}, "<think></think>"), "t");
  EXPECT_EQ(Next({kNone, kTrue}, "true<|im_end|>free"), "");
}

TEST(GuideTest, ToolsLeaveTheTextFreeUnlessACallIsRequired) {
  const std::string section = kSection;
  EXPECT_EQ(Next({.tools = true}, "a"), "*<|im_end|>" + section);
  EXPECT_EQ(Next({.tools = true, .must_call = true}), section);
  EXPECT_EQ(Next({kBegun, nullptr, true, true}), "*</think>" + section);
  EXPECT_EQ(Next({kNone, kTrue, true}), "t" + section);
  EXPECT_EQ(Next({kNone, kTrue, true}, "true"), "<|im_end|>");
}

TEST(GuideTest, ACallNamesAToolAndFitsItsSchema) {
  const Form form = {.tools = true};
  std::string text = kSection;
  const std::pair<const char*, const char*> steps[] = {
      {"", "<|tool_call_begin|>"},
      {"<|tool_call_begin|>functions.", "fg"},
      {"g:1", ":"},
      {":7", "0123456789<|tool_call_argument_begin|>"},
      {"<|tool_call_argument_begin|>{", "}"},
      {"}", "<|tool_call_end|>"},
      {"<|tool_call_end|>", "<|tool_calls_section_end|><|tool_call_begin|>"},
      {"<|tool_call_begin|>functions.f:8<|tool_call_argument_begin|>{\"", "x"},
      {"x\":1}<|tool_call_end|><|tool_calls_section_end|>", "<|im_end|>"}};
  for (const auto& [more, next] : steps)
    EXPECT_EQ(Next(form, text += more), next);
}

TEST(GuideTest, WhiteSpaceEndsUnlessNothingElseFits) {
  const std::string opened = absl::StrCat(kCallOfF, "{");
  EXPECT_EQ(Next({.tools = true}, opened + "       "), "\t\n\r \"");
  EXPECT_EQ(Next({.tools = true}, opened + "        "), "\"");
  EXPECT_EQ(Next({.answer = R"({"const": "          "})"}, "\"         "), " ");
}

TEST(GuideTest, ASchemaThatNothingFitsHasNoMaskAndTakesNoToken) {
  Guide guide = GuideAfter({.answer = R"({"$ref": "#"})"});
  EXPECT_THAT(MaskAt(guide), testing::IsEmpty());
  EXPECT_FALSE(guide.Push('1'));
}

// Each tree is a piece of a reply with wrong and right branches off it.
TEST(GuideTest, EachNodeGetsTheMaskOfItsOwnPath) {
  const Form form = {kBegun, nullptr, true};
  const std::vector<int32_t> reply =
      ByteTokenizer()
          .Encode(absl::StrCat("a</think>b", kCallOfF,
                               R"({"x": [1, "y"]}<|tool_call_end|>)",
                               "<|tool_calls_section_end|><|im_end|>"),
                  Markers::kParse)
          .value();
  std::mt19937 random(1);
  Guide guide = GuideAfter(form);
  int masked = 0;
  for (size_t root = 0; root + kMaxTreeDepth < reply.size(); ++root) {
    Tree trees[2] = {{.actual = 3}, {.actual = 32}};
    Tree& tree = trees[1];
    for (int node = 1; node < tree.actual; ++node) {
      const bool true_path = node <= kMaxTreeDepth;
      tree.parent[node] = true_path ? node - 1 : random() % node;
      tree.token[node] =
          reply[true_path ? root + node - 1 : random() % reply.size()];
    }
    Guide* const guides[] = {nullptr, &guide};
    const StepMasks masks = MaskTrees(guides, trees, kVocabSize);
    // A rank's slice need not start or end with a word.
    const WordRange slice = WordRange::Covering(48, 240);
    std::vector<uint32_t> rows(35 * slice.count);
    masks.Slice(slice).Spread(slice, rows.data());

    for (int row = 0; row < 35; ++row) {
      std::vector<int32_t> path;
      for (int node = row - 3; node > 0; node = tree.parent[node]) {
        path.insert(path.begin(), tree.token[node]);
      }
      path.insert(path.begin(), reply.begin(), reply.begin() + root);
      Guide alone = GuideAfter(form);
      std::vector<uint32_t> expected;
      if (row >= 3 &&
          std::ranges::all_of(path, std::bind_front(&Guide::Push, &alone))) {
        expected = MaskAt(alone);
      }
      masked += expected.empty() ? 0 : 1;
      expected.resize(kVocabSize / 32, ~0U);
      ASSERT_TRUE(std::ranges::equal(
          std::span(rows).subspan(row * slice.count, slice.count),
          std::span(expected).subspan(slice.first, slice.count)))
          << "row " << row << " after " << root << " tokens";
    }
    ASSERT_TRUE(guide.Push(reply[root]));
  }
  EXPECT_GT(masked, 300);
}

}  // namespace
}  // namespace kdtree
