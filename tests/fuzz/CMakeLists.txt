# Without KDTREE_FUZZ the targets are only compiled, so that they keep up with the code.
# REACHES names sources to take from a library that is too large to build for one parser.
function(kdtree_fuzzer parser)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "REACHES;LIBRARIES")
  if(KDTREE_FUZZ)
    list(TRANSFORM arg_REACHES PREPEND ${PROJECT_SOURCE_DIR}/)
    add_executable(${parser}_fuzzer ${parser}_fuzzer.cc ${arg_REACHES})
    target_link_options(${parser}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${parser}_fuzzer OBJECT ${parser}_fuzzer.cc)
    target_compile_options(${parser}_fuzzer PRIVATE -O0)
  endif()
  target_link_libraries(${parser}_fuzzer PRIVATE ${arg_LIBRARIES})
endfunction()

kdtree_fuzzer(kdtr LIBRARIES kdtree_kdtr)
kdtree_fuzzer(reply LIBRARIES kdtree_text)
kdtree_fuzzer(request
  REACHES server/request/constraints.cc server/openai/fields.cc server/openai/requests.cc
          server/grpc/proto_mapping.cc server/speculation_name.cc server/request/validator.cc
  LIBRARIES kdtree_files kdtree_grammar kdtree_proto absl::random_random)
target_compile_definitions(request_fuzzer PRIVATE KDTREE_VERSION="${PROJECT_VERSION}")
kdtree_fuzzer(safetensors
  REACHES engine/checkpoint/safetensors.cc
  LIBRARIES kdtree_files absl::flat_hash_map)
kdtree_fuzzer(tokenizer LIBRARIES kdtree_text)
