add_subdirectory(check)
add_library(kdtree_decode STATIC decode.cc)

add_subdirectory(cpu)
add_subdirectory(cuda)
