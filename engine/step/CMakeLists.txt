add_library(kdtree_step STATIC graphs.cc group.cc halves.cc host_collective.cc host_tier.cc layout.cc
            masks.cc packed.cc peers.cc prompt_scores.cc rank.cc rank_load.cc stages.cc)
target_link_libraries(kdtree_step PUBLIC kdtree_model PRIVATE spdlog::spdlog)
