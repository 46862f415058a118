find_package(Boost 1.81 CONFIG REQUIRED)
find_package(CLI11 REQUIRED)
find_package(OpenSSL 3 REQUIRED)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET libsystemd)

# Everything but main. It needs only the Engine interface, so tests and
# benchmarks can serve an engine of their own.
add_library(kdtree_serving STATIC
  access.cc
  address.cc
  flags.cc
  grpc/acceptor.cc
  grpc/listen.cc
  grpc/proto_mapping.cc
  grpc/server.cc
  grpc/service.cc
  http/browser_guard.cc
  http/connection.cc
  http/exchange.cc
  http/listener.cc
  http/request_parser.cc
  http/response_writer.cc
  hub_cache.cc
  lifecycle.cc
  log.cc
  metrics.cc
  openai/fields.cc
  openai/generation.cc
  openai/requests.cc
  openai/responses.cc
  openai/server.cc
  options.cc
  request/constraints.cc
  request/intake.cc
  request/record.cc
  request/relay.cc
  request/validator.cc
  speculation_name.cc
  systemd.cc)
target_compile_definitions(kdtree_serving PRIVATE KDTREE_VERSION="${PROJECT_VERSION}")
target_link_libraries(kdtree_serving
  PUBLIC kdtree_base kdtree_proto kdtree_threads
  PRIVATE kdtree_files kdtree_grammar kdtree_text kdtree_tls absl::random_random Boost::headers
    CLI11::CLI11 OpenSSL::SSL PkgConfig::PROMETHEUS PkgConfig::SYSTEMD spdlog::spdlog)
if(KDTREE_SANITIZE STREQUAL thread)
  # Asio uses fences, which the sanitizer cannot see, beside mutexes, which it can.
  set_source_files_properties(http/listener.cc PROPERTIES COMPILE_OPTIONS -Wno-tsan)
endif()

add_subdirectory(ranks)

set(compilers "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
if(KDTREE_CUDA)
  string(APPEND compilers " and nvcc ${CMAKE_CUDA_COMPILER_VERSION}")
endif()
add_executable(kdtree-server main.cc self_check.cc)
target_compile_definitions(kdtree-server PRIVATE
  KDTREE_VERSION="${PROJECT_VERSION}" KDTREE_COMPILERS="${compilers}")
target_link_libraries(kdtree-server PRIVATE kdtree_serving kdtree_ranks spdlog::spdlog)
