include(CMakeFindDependencyMacro)
find_dependency(absl)
find_dependency(OpenSSL 3)
find_dependency(Protobuf)
find_dependency(gRPC CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/kdtree-targets.cmake)
