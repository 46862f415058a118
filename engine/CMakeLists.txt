add_subdirectory(checkpoint)
add_subdirectory(text)
add_subdirectory(grammar)
add_subdirectory(model)
add_subdirectory(step)
add_subdirectory(schedule)

add_library(kdtree_engine STATIC
  start/agreement.cc start/draft_variants.cc start/dry_run.cc start/memory_plan.cc
  start/model_files.cc start/placement.cc start/self_check.cc start/sizing.cc start/start.cc)
target_link_libraries(kdtree_engine
  PUBLIC kdtree_check kdtree_step kdtree_text
  PRIVATE kdtree_checkpoint kdtree_cpu kdtree_cuda kdtree_schedule spdlog::spdlog)
