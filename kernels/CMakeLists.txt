add_subdirectory(check)
add_library(kdtree_rendezvous INTERFACE)
target_link_libraries(kdtree_rendezvous INTERFACE kdtree_base Threads::Threads)

add_library(kdtree_decode STATIC decode.cc)

add_subdirectory(cpu)
add_subdirectory(cuda)
