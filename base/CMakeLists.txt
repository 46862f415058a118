add_library(kdtree_base INTERFACE)
target_link_libraries(kdtree_base INTERFACE absl::status absl::statusor absl::strings absl::str_format)

add_library(kdtree_files STATIC api_key_source.cc file.cc json.cc mapped_file.cc settings.cc)
target_link_libraries(kdtree_files PUBLIC kdtree_base $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

find_package(OpenSSL 3 REQUIRED)
add_library(kdtree_tls STATIC tls.cc)
target_link_libraries(kdtree_tls PUBLIC kdtree_base PRIVATE kdtree_files OpenSSL::Crypto)

add_library(kdtree_threads STATIC parallel.cc worker_pool.cc)
target_link_libraries(kdtree_threads PUBLIC Threads::Threads)
