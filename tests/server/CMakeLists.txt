add_library(kdtree_server_fakes STATIC fake_engine.cc http_client.cc)
target_link_libraries(kdtree_server_fakes PUBLIC kdtree_serving kdtree_schedule kdtree_text)

kdtree_test(server_test
  SOURCES grpc_limits_test.cc grpc_server_test.cc http_listener_test.cc lifecycle_test.cc
          openai_test.cc relay_test.cc
  LIBRARIES kdtree_server_fakes kdtree_client nlohmann_json::nlohmann_json)

if(KDTREE_SANITIZE STREQUAL thread)
  target_sources(server_test PRIVATE grpc_for_tsan.cc)
  target_link_libraries(server_test PRIVATE absl::synchronization)
endif()

# These start no thread.
if(NOT KDTREE_SANITIZE)
  target_sources(server_test PRIVATE flags_test.cc hub_cache_test.cc reply_test.cc terminal_test.cc
                 validator_test.cc)
  target_link_libraries(server_test PRIVATE kdtree_commands)
endif()
