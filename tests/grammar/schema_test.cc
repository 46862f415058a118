#include "engine/grammar/schema.h"

#include <random>
#include <regex>

#include "engine/grammar/compiler.h"
#include "engine/grammar/strings.h"
#include "tests/testing.h"
#include "tests/text/small_vocabulary.h"

namespace kdtree {
namespace {

using enum GrammarSource::Kind;

GrammarCompiler& Compiler() {
  static GrammarCompiler compiler(ByteTokenizer(), ByteTokenizer().size());
  return compiler;
}

bool Matches(const Grammar& grammar, std::string_view text) {
  Matcher matcher(grammar);
  return std::ranges::all_of(
             text, [&](unsigned char byte) { return matcher.Push(byte); }) &&
         matcher.complete();
}

struct Case {
  const char* schema;
  std::vector<const char*> fitting;
  std::vector<const char*> others;
};

void Check(GrammarSource::Kind kind, std::initializer_list<Case> cases) {
  for (const auto& [schema, fitting, others] : cases) {
    SCOPED_TRACE(schema);
    ASSERT_OK_AND_ASSIGN(const GrammarPtr grammar,
                         Compiler().Compile({kind, schema}));
    for (const char* text : fitting)
      EXPECT_TRUE(Matches(*grammar, text)) << text;
    for (const char* text : others)
      EXPECT_FALSE(Matches(*grammar, text)) << text;
  }
}

TEST(SchemaTest, PropertiesComeInTheOrderGiven) {
  Check(kSchema,
        {{R"({"properties": {"z": {}, "a": {}}, "required": ["a"]})",
          {R"({"z": 1, "a": 2})", "{\n  \"a\":2\n}"},
          {R"({"a": 2, "z": 1})", R"({"z": 1})", R"({"a": 2, "b": 1})"}}});
}

// Left to itself, the library gets each of these wrong.
TEST(SchemaTest, MendsWhatTheLibraryMisreads) {
  Check(
      kSchema,
      {{R"({"minLength": 2, "maxLength": 5})",
        {R"("ab")", R"("ééééé")", R"("a\n\"")"},
        {R"("a")", R"("\n")", R"("abcdef")", "\"a\tb\""}},
       {R"({"pattern": "^https?://"})", {R"("http://a")"}, {R"("xhttp://")"}},
       {R"({"pattern": "a|b"})", {R"("xbx")"}, {R"("x")", R"("a"")"}},
       {R"({"type": "object", "required": ["a"]})", {R"({"a": 1})"}, {"{}"}},
       {R"({"type": "array", "minItems": 1})", {"[1, {}]"}, {"[]"}},
       {R"({"type": "object", "properties": {}})", {R"({"a": 1})"}, {"1"}},
       {R"({"type": "string", "enum": ["a", 1]})", {R"("a")"}, {"1"}},
       {R"({"type": "string", "format": "date-time"})",
        {R"("2024-02-29T23:59:01.5+01:00")", R"("2000-02-29T00:00:00Z")",
         R"("2023-12-31T00:00:00Z")"},
        {R"("2023-02-29T00:00:00Z")", R"("2100-02-29T00:00:00Z")",
         R"("2023-04-31T00:00:00Z")"}},
       {R"({"type": "string", "format": "ipv4"})",
        {R"("10.0.199.255")"},
        {R"("1.2.3.04")"}},
       {R"({"type": "string", "format": "ipv6"})",
        {R"("::")", R"("fe80::1")", R"("1:2:3:4:5:6:7:8")"},
        {R"("1:2:3:4::5:6:7:8")", R"("1:2")"}},
       {R"({"pattern": "^(ab+)?[)?]$"})", {R"("abb?")", R"("?")"}, {R"("b?")"}},
       {R"({"minimum": 3})", {"3.5"}, {"2"}},
       {R"({"prefixItems": [{"properties": {"title": {"const": 1}}},
                              {"properties": {"default": {"const": 2}}}]})",
        {R"([{"title": 1}, {"default": 2}])"},
        {R"([{"title": 1}, {"title": 1}])"}},
       {R"({"properties": {"a/b": {"enum": ["c/d"]},
                             "c": {"$ref": "#/properties/a~1b"}}})",
        {R"({"a/b": "c/d", "c": "c/d"})"},
        {R"({"c": 1})"}}});
}

TEST(SchemaTest, BoundsAreMadeToSuitTheLibrary) {
  Check(
      kSchema,
      {{R"({"type": "integer", "minimum": 0.5, "exclusiveMaximum": 2.5})",
        {"1", "2"},
        {"0", "3"}},
       {R"({"type": "integer", "exclusiveMinimum": -1.5, "maximum": 0.5})",
        {"-1", "0"},
        {"-2", "1"}},
       {R"({"type": "integer", "minimum": 0, "maximum": 18446744073709551615})",
        {"0", "1234567890123456789"},
        {"-1", "18446744073709551616"}},
       {R"({"minimum": 0.07, "maximum": 0.07})", {"0.07"}, {""}},
       {R"({"exclusiveMinimum": 0, "maximum": 1e-6})",
        {"0.000001"},
        {"", "0"}}});
}

TEST(SchemaTest, ListedIntegersAreExactOrRefused) {
  Check(kSchema, {{R"({"enum": [9223372036854775807, -9223372036854775808]})",
                   {"9223372036854775807", "-9223372036854775808"},
                   {"9223372036854775806", "9223372036854775808"}}});
  for (const char* schema :
       {R"({"const": 9223372036854775808})",
        R"({"const": -9223372036854775809})",
        R"({"enum": [1, 18446744073709551615]})",
        R"({"type": "integer", "enum": [1, 18446744073709551617]})",
        R"({"const": {"ids": [9223372036854775809]}})"}) {
    EXPECT_THAT(Compiler().Compile({kSchema, schema}), FailsWith("64-bit"))
        << schema;
  }
  Check(kArguments, {{R"({"properties": {"id": {"type": "integer",
                                   "enum": [1, 18446744073709551615]}}})",
                      {R"({"id": 1})", R"({"id": 18446744073709551615})"},
                      {R"({"id": "a"})"}}});
}

TEST(SchemaTest, AFormatCoversALengthOfOne) {
  Check(kSchema, {{R"({"type": "string", "format": "uri", "minLength": 1})",
                   {R"("https://example.com/a?b")"},
                   {R"("")", R"("word")"}}});
}

TEST(SchemaTest, RefusesWhatItCannotEnforce) {
  const std::string long_text(kMaxLiteralBytes + 1, 'a');
  const std::pair<std::string, const char*> refusals[] = {
      {R"({"properties": {"a": {"not": {}}}})",
       "not is not supported at \"#/properties/a\""},
      {R"({"uniqueItems": true})", "uniqueItems"},
      {R"({"allOf": [{}, {}]})", "allOf"},
      {R"({"oneOf": [{"minimum": 1}, {"maximum": 2}]})", "oneOf"},
      {R"({"multipleOf": 0.5})", "multipleOf"},
      {R"({"anyOf": [{}], "minimum": 1})", "minimum beside anyOf"},
      {R"({"anyOf": [{}], "type": "string"})", "type beside anyOf"},
      {R"({"anyOf": [{}], "properties": {}})", "anyOf beside properties"},
      {R"({"$ref": "other.json"})", "$ref"},
      {R"({"$ref": "#/$defs/absent"})", "$ref"},
      {R"({"$ref": 1})", "$ref"},
      {R"({"pattern": "^é.$"})", "pattern"},
      {R"({"pattern": "^(?=a).$"})", "pattern"},
      {R"({"pattern": "^(.{99}){99}$"})", "counting"},
      {R"({"pattern": "^.{1,255}$"})", "pattern"},
      {R"({"pattern": "^a$", "maxLength": 3})", "length"},
      {R"({"format": "uuid", "maxLength": 40})", "length beside format"},
      {R"({"anyOf": [{}], "format": "date"})", "format beside anyOf"},
      {R"({"exclusiveMinimum": 0, "maximum": 1e-7})", "range"},
      {R"({"minimum": 0, "exclusiveMinimum": true})", "range"},
      {R"({"type": "integer", "minimum": 1e19})", "range"},
      {R"({"minLength": 5000})", "counting"},
      {R"({"minLength": 2, "maxLength": 1})", "minLength"},
      {R"({"minLength": "2"})", "minLength"},
      {R"({"required": [1]})", "required"},
      {R"({"properties": []})", "properties"},
      {R"({"items": 1})", "no schema"},
      {R"({"type": "text"})", "text"},
      {R"({"type": []})", "type"},
      {R"({"enum": []})", "enum"},
      {R"({"const": ")" + long_text + "\"}", "listed values"},
      {R"({"additionalProperties": true, "required": [")" +
           std::string(60'000, 'a') + "\"]}",
       "a name of over"},
      {R"({"pattern": ")" + std::string(100'000, '(') + "a" +
           std::string(100'000, ')') + "\"}",
       "pattern"},
      {"{", "not JSON"},
      {std::string(kMaxSchemaBytes + 1, ' '), "bytes"}};
  for (const auto& [schema, why] : refusals) {
    EXPECT_THAT(Compiler().Compile({kSchema, schema}), FailsWith(why))
        << schema.substr(0, 80);
  }
  std::string wide = R"({"anyOf": [{})";
  for (int i = 0; i < kMaxSubschemas; ++i) wide += ", {}";
  EXPECT_THAT(Compiler().Compile({kSchema, wide + "]}"}),
              FailsWith("subschemas"));
}

TEST(SchemaTest, ArgumentsThatAreNotStrictGetWhatCanBeEnforced) {
  Check(
      kArguments,
      {{R"({"properties": {"a": {"items": {"const": 1}, "uniqueItems": true}}})",
        {R"({"a": [1, 1]})"},
        {R"({"a": [2]})"}},
       {R"({"properties": {"code": {"pattern": "\\S", "minLength": 1}}})",
        {R"({"code": "a\n"})"},
        {R"({"code": ""})"}},
       {R"({"properties": {"a": {"type": "text"}}})", {R"({"b": 1})"}, {"1"}},
       {R"({"properties": {"a": {"minimum": 1e-9, "maximum": 1e-7}}})",
        {R"({"a": 1e-8})"},
        {R"({"a": })", R"({"a": "b"})"}},
       {R"({"allOf": [{}, {}]})", {R"({"b": 1})"}, {"1"}},
       {R"({"$ref": "other.json"})", {R"({"b": 1})"}, {"1"}},
       {"{}", {R"({"b": 1})"}, {"1"}}});
}

TEST(SchemaTest, KeepsWhatItHasCompiled) {
  const GrammarSource source = {kSchema, R"({"const": "kept"})"};
  EXPECT_FALSE(Compiler().Has(source));
  ASSERT_OK_AND_ASSIGN(const GrammarPtr first, Compiler().Compile(source));
  EXPECT_TRUE(Compiler().Has(source));
  EXPECT_EQ(Compiler().Compile(source).value(), first);
}

std::string RandomPattern(std::mt19937& random, int depth) {
  const char* const atoms[] = {"a", "b", "c", "[ab]", "[^a]", "."};
  const char* const repeats[] = {"",    "",      "",      "?",    "*", "+",
                                 "{2}", "{0,2}", "{1,2}", "{2,}", "+?"};
  std::string pattern;
  for (int count = 1 + random() % 3; count > 0; --count) {
    pattern += depth > 0 && random() % 2 == 0
                   ? "(" + RandomPattern(random, depth - 1) + ")"
                   : atoms[random() % std::size(atoms)];
    pattern += repeats[random() % std::size(repeats)];
    if (count > 1 && random() % 4 == 0) pattern += '|';
  }
  return pattern;
}

TEST(SchemaTest, PatternsAgreeWithTheStandardLibrarys) {
  std::vector<std::string> texts = {""};
  for (size_t i = 0; texts[i].size() < 4; ++i) {
    for (const char c : {'a', 'b', 'c'}) texts.push_back(texts[i] + c);
  }
  std::mt19937 random(1);
  int enforced = 0;
  for (int round = 0; round < 2000; ++round) {
    const std::string pattern =
        "^(" + RandomPattern(random, 1 + round % 2) + ")$";
    const auto grammar =
        Compiler().Compile({kSchema, R"({"pattern": ")" + pattern + "\"}"});
    if (!grammar.ok()) continue;
    ++enforced;
    // Without backtracking, which nested repeats would keep busy for ever.
    const std::regex expected(pattern, std::regex_constants::__polynomial);
    for (const std::string& text : texts) {
      ASSERT_EQ(Matches(**grammar, '"' + text + '"'),
                std::regex_match(text, expected))
          << pattern << " on " << text;
    }
  }
  EXPECT_GT(enforced, 1500);
}

TEST(SchemaTest, CountsAPatternsRepeats) {
  EXPECT_EQ(CountPatternCharacters(R"([a{9}]{2,5}\{x)"), 7);
  EXPECT_EQ(CountPatternCharacters("(a{3}b){4}c"), 17);
  EXPECT_EQ(CountPatternCharacters("a{99999999999999999999}"), 1'000'000);
}

}  // namespace
}  // namespace kdtree
