find_package(CLI11 REQUIRED)

add_library(kdtree_client STATIC client.cc)
target_link_libraries(kdtree_client PUBLIC kdtree_base kdtree_proto kdtree_tls)

add_library(kdtree_commands STATIC chat.cc commands.cc terminal.cc)
target_link_libraries(kdtree_commands PUBLIC kdtree_client PRIVATE absl::cleanup)

add_subdirectory(load)

add_executable(kdtree load/flags.cc main.cc)
target_compile_definitions(kdtree PRIVATE KDTREE_VERSION="${PROJECT_VERSION}")
target_link_libraries(kdtree PRIVATE
  kdtree_commands kdtree_files kdtree_load_test kdtree_tls CLI11::CLI11)
