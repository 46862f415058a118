kdtree_test(collectives_test SOURCES dealt_test.cc host_test.cc sums_test.cc
  LIBRARIES kdtree_rig kdtree_thread_rendezvous)

if(KDTREE_CUDA)
  target_sources(collectives_test PRIVATE churn.cu churn_test.cc)
  target_link_libraries(collectives_test PRIVATE CUDA::cudart_static)
  set_source_files_properties(churn.cu PROPERTIES COMPILE_OPTIONS --expt-relaxed-constexpr)
endif()
