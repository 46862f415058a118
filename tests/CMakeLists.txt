find_package(GTest REQUIRED)
include(GoogleTest)

add_library(kdtree_testing testing.cc)
target_compile_definitions(kdtree_testing PRIVATE KDTREE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(kdtree_testing PUBLIC kdtree_base GTest::gmock GTest::gtest_main)

# One test program, with a CTest entry for each of its cases.
function(kdtree_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} kdtree_testing)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                       WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

add_subdirectory(bench)
add_subdirectory(checkpoint)
add_subdirectory(collectives)
add_subdirectory(kernels)
add_subdirectory(load)
add_subdirectory(model)
add_subdirectory(ranks)
add_subdirectory(refs)
add_subdirectory(schedule)
add_subdirectory(server)
add_subdirectory(text)
