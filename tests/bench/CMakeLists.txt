find_package(CLI11 REQUIRED)

add_library(kdtree_projection STATIC projection.cc scripted_rank.cc)
target_link_libraries(kdtree_projection PUBLIC kdtree_schedule kdtree_step)

add_executable(kdtree-bench fake_checkpoint.cc load.cc attention.cc main.cc rank_step.cc scheduler.cc
               constrained.cc drafting.cc formats.cc long_prompts.cc ops.cc serving.cc shared_noise.cc
               speculation.cc tree_kernels.cc)
target_link_libraries(kdtree-bench PRIVATE kdtree_schedule kdtree_step kdtree_cpu kdtree_cuda CLI11::CLI11
                      kdtree_engine kdtree_projection kdtree_serving nlohmann_json::nlohmann_json spdlog::spdlog)
# The load benchmarks fail if their checkpoint no longer fits the loader.
add_test(NAME LoadBenchmark.PlansItsCheckpoint COMMAND kdtree-bench load-plan --layers 2)

add_executable(kdtree-front-end-bench front_end.cc)
target_link_libraries(kdtree-front-end-bench PRIVATE kdtree_server_fakes)

add_executable(kdtree-tokenize-bench tokenize.cc)
target_link_libraries(kdtree-tokenize-bench PRIVATE kdtree_text)

add_executable(kdtree-paced-server paced_server.cc)
target_link_libraries(kdtree-paced-server PRIVATE kdtree_schedule kdtree_serving)

add_executable(kdtree-projected-server projected_server.cc)
target_link_libraries(kdtree-projected-server PRIVATE kdtree_cpu kdtree_cuda kdtree_engine kdtree_projection
                      kdtree_serving)
