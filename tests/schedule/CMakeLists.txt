kdtree_test(schedule_test
  SOURCES cache_test.cc fake_runner.cc rig.cc scheduler_test.cc
  LIBRARIES kdtree_schedule)

# These judge choices by a made-up clock, and would bring in the CPU kernels.
if(NOT KDTREE_SANITIZE)
  target_sources(schedule_test PRIVATE prefill_test.cc speculator_test.cc)
  target_link_libraries(schedule_test PRIVATE kdtree_cpu kdtree_projection)
endif()

kdtree_test(start_test
  SOURCES memory_plan_test.cc start_test.cc
  LIBRARIES kdtree_engine)
