find_package(Protobuf REQUIRED)
find_package(gRPC CONFIG REQUIRED)

# Compiles kdtree/v1/<name>.proto into `library`. It also writes the file
# `descriptors`, for programs that have no protoc, such as the end-to-end tests.
function(kdtree_protocol library name descriptors)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/kdtree/v1/${name})
  set(generated ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
  set(descriptor_set ${PROJECT_BINARY_DIR}/${descriptors})

  add_custom_command(
    OUTPUT ${generated} ${descriptor_set}
    COMMAND protobuf::protoc --proto_path=${CMAKE_CURRENT_SOURCE_DIR}
            --cpp_out=${CMAKE_CURRENT_BINARY_DIR}
            --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            --descriptor_set_out=${descriptor_set} --include_imports
            kdtree/v1/${name}.proto
    DEPENDS kdtree/v1/${name}.proto
    VERBATIM)

  add_library(${library} STATIC ${generated})
  target_include_directories(${library} SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
  target_link_libraries(${library} PUBLIC gRPC::grpc++ gRPC::grpc++_reflection protobuf::libprotobuf)
endfunction()

kdtree_protocol(kdtree_proto inference kdtree.binpb)
kdtree_protocol(kdtree_ranks_proto ranks kdtree-ranks.binpb)
kdtree_protocol(kdtree_load_proto load kdtree-load.binpb)
target_link_libraries(kdtree_load_proto PUBLIC kdtree_proto)
