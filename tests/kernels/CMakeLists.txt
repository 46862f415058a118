add_library(kdtree_thread_rendezvous STATIC thread_rendezvous.cc)
target_link_libraries(kdtree_thread_rendezvous PUBLIC kdtree_base Threads::Threads)

add_library(kdtree_rig INTERFACE)
target_link_libraries(kdtree_rig INTERFACE kdtree_check kdtree_cpu kdtree_cuda)

kdtree_test(kernels_test
  SOURCES backend_test.cc checks_test.cc dealt_test.cc ranks_test.cc run_test.cc sample_test.cc
  LIBRARIES kdtree_rig kdtree_step)

if(KDTREE_CUDA)
  add_library(faulty_kernels OBJECT faulty_kernels.cu)
  set_target_properties(faulty_kernels PROPERTIES CUDA_ARCHITECTURES "100-real;120-real")
  add_test(NAME CheckKernels.FindsEachPlantedFaultAndNoOther
    COMMAND ${PROJECT_SOURCE_DIR}/.venv/bin/python ${PROJECT_SOURCE_DIR}/scripts/check_kernels.py
            $<TARGET_OBJECTS:faulty_kernels>)
  set_tests_properties(CheckKernels.FindsEachPlantedFaultAndNoOther PROPERTIES PASS_REGULAR_EXPRESSION
    "sm_100: Spills spills registers
sm_100: UsesStaticSharedMemory has 256 bytes of static shared memory
sm_120: CopiesToClusterMemory makes a bulk copy [^\n]*
sm_120: Spills spills registers
sm_120: UsesStaticSharedMemory has 256 bytes of static shared memory
5 faults")
endif()
