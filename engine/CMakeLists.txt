add_subdirectory(checkpoint)
add_subdirectory(text)
add_subdirectory(grammar)
add_subdirectory(model)
add_subdirectory(step)
add_subdirectory(schedule)

add_library(kdtree_engine STATIC agreement.cc draft_variants.cc dry_run.cc memory_plan.cc placement.cc
            self_check.cc start.cc)
target_link_libraries(kdtree_engine
  PUBLIC kdtree_check kdtree_step kdtree_text
  PRIVATE kdtree_checkpoint kdtree_cpu kdtree_cuda kdtree_schedule spdlog::spdlog)
