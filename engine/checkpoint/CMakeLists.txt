add_library(kdtree_checkpoint STATIC checkpoint.cc config.cc quantization.cc rope.cc safetensors.cc)
target_link_libraries(kdtree_checkpoint
  PUBLIC kdtree_files absl::flat_hash_map absl::function_ref absl::inlined_vector
  PRIVATE kdtree_threads)
