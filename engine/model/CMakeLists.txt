add_library(kdtree_model STATIC
  checkpoint_filler.cc dflash.cc dflash_weights.cc kimi.cc kimi_weights.cc lane.cc loader.cc
  manifest.cc pass.cc random_filler.cc shard.cc skipped.cc slice.cc stored_rows.cc tensor_source.cc)
target_link_libraries(kdtree_model PUBLIC kdtree_base kdtree_checkpoint kdtree_threads
                      PRIVATE kdtree_decode absl::flat_hash_set spdlog::spdlog)
