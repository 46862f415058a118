find_library(XGRAMMAR_LIBRARY libxgrammar.a)
find_path(XGRAMMAR_INCLUDE_DIR xgrammar/xgrammar.h)
if(NOT XGRAMMAR_LIBRARY OR NOT XGRAMMAR_INCLUDE_DIR)
  message(FATAL_ERROR "XGrammar is missing: run scripts/install-xgrammar.sh [PREFIX], and add any "
                      "PREFIX of your own to CMAKE_PREFIX_PATH")
endif()

add_library(kdtree_grammar STATIC
  compiler.cc guide.cc library.cc numbers.cc schema.cc string_rewriter.cc strings.cc
  token_classes.cc)
target_include_directories(kdtree_grammar SYSTEM PRIVATE ${XGRAMMAR_INCLUDE_DIR})
target_link_libraries(kdtree_grammar
  PUBLIC kdtree_text
  PRIVATE kdtree_files absl::flat_hash_map ${XGRAMMAR_LIBRARY} Threads::Threads)
