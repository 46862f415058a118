find_package(CURL REQUIRED)

add_library(kdtree_load_test STATIC
  bench.cc
  driver.cc
  grpc_endpoint.cc
  html.cc
  http.cc
  openai_endpoint.cc
  plot.cc
  prompt_file.cc
  record.cc
  summary.cc
  tables.cc
  workload.cc)
# The client waits for the server; optimising more would only slow the build.
target_compile_options(kdtree_load_test PRIVATE -O1)
target_link_libraries(kdtree_load_test
  PUBLIC kdtree_client kdtree_load_proto
  PRIVATE kdtree_commands kdtree_files absl::cleanup absl::time CURL::libcurl Threads::Threads)
