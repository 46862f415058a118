# 10.40 brought \p{sc=Han} and \p{White_Space}.
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

add_library(kdtree_text STATIC
  byte_pair_encoder.cc chat_format.cc chat_markers.cc chat_template.cc python_json.cc
  reply_parser.cc special_tokens.cc splitter.cc stop_matcher.cc text_stream.cc tokenizer.cc
  tokenizer_json.cc tool_declaration.cc utf8.cc)
target_link_libraries(kdtree_text
  PUBLIC kdtree_base
  PRIVATE kdtree_files absl::flat_hash_map absl::function_ref absl::inlined_vector OpenSSL::Crypto
          PkgConfig::PCRE2)
