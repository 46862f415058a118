add_library(kdtree_schedule STATIC
  acceptance_log.cc batcher.cc budget.cc calibrator.cc chunks.cc kv_cache.cc page_pool.cc
  prefill_cost.cc roster.cc scheduler.cc sequence.cc speculator.cc step_costs.cc tree_masks.cc
  warm_up.cc)
target_link_libraries(kdtree_schedule
  PUBLIC kdtree_grammar kdtree_text absl::flat_hash_map Threads::Threads
  PRIVATE kdtree_threads spdlog::spdlog)
