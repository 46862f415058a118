set(without_cuda driver.cc collectives/choice.cc collectives/host_settings.cc)

if(NOT KDTREE_CUDA)
  add_library(kdtree_cuda absent.cc ${without_cuda})
  target_link_libraries(kdtree_cuda PUBLIC kdtree_base Threads::Threads)
  return()
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
          PATH_SUFFIXES include REQUIRED)
file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h nccl_all_to_all REGEX " ncclAlltoAll\\(")
if(NOT nccl_all_to_all)
  message(FATAL_ERROR "NCCL 2.28 or later is needed, and ${NCCL_INCLUDE_DIR}/nccl.h is older")
endif()
# NVIDIA's Python wheel has no name for the library but its soname.
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ENV NCCL_ROOT ${CUDAToolkit_LIBRARY_DIR}
             PATH_SUFFIXES lib REQUIRED)

add_library(kdtree_cuda ${without_cuda}
  collectives/exchange.cu collectives/idle.cu collectives/join.cc collectives/long_sums.cc
  collectives/nccl.cc
  collectives/peers.cc collectives/probe.cc collectives/simulated_link.cc
  backend.cc cuda_ops.cc describe.cc queue.cc side_queue.cc workspace.cc
  compact_kv.cu draft_attention.cu draft_kv.cu draft_merge.cu
  experts_decode.cu experts_prefill.cu linear.cu linear_quantized.cu
  mla_absorb.cu mla_attend.cu mla_dealt.cu mla_merge.cu mla_plan.cu
  move_pages.cu residual.cu route.cu rows.cu
  prompt_attend.cu prompt_expand.cu
  sample.cu settle.cu top_candidates.cu tree_accept.cu tree_build.cu weights.cu)
target_compile_options(kdtree_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
target_link_libraries(kdtree_cuda PUBLIC kdtree_base Threads::Threads PRIVATE CUDA::cublas CUDA::cudart_static
                      ${NCCL_LIBRARY} spdlog::spdlog)
target_include_directories(kdtree_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
