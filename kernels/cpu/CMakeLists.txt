add_library(kdtree_cpu STATIC attention.cc backend.cc dense.cc draft_attention.cc feed_forward.cc
            fp8_cell.cc mla.cc sample.cc step.cc vectors.cc)
target_link_libraries(kdtree_cpu PUBLIC kdtree_base kdtree_decode kdtree_threads)
# The reference rounds as it is written, whichever instructions the machine has.
target_compile_options(kdtree_cpu PRIVATE -ffp-contract=off)
