# What `cmake --install` puts where, and the Debian package of the same files.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(source ${PROJECT_SOURCE_DIR})
set(data_dir ${CMAKE_INSTALL_DATADIR}/kdtree)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/kdtree)
set(cmake_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kdtree)

# CUDA and NCCL are often outside the loader's search path.
set_target_properties(kdtree-server PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS kdtree kdtree-server)

install(DIRECTORY ${source}/examples/tiny-kimi/target ${source}/examples/tiny-kimi/draft
        DESTINATION ${data_dir}/tiny-kimi)
install(FILES ${source}/examples/tiny-kimi/prompts.jsonl DESTINATION ${data_dir}/tiny-kimi)
install(DIRECTORY ${source}/docs/ TYPE DOC)
# XGrammar is linked statically.
install(DIRECTORY ${XGRAMMAR_INCLUDE_DIR}/../share/licenses/xgrammar
        DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses)

# Nothing goes to /etc, so no installation can overwrite a config or a key.
install(DIRECTORY ${source}/deploy DESTINATION ${data_dir})
install(FILES ${source}/deploy/kdtree.service DESTINATION lib/systemd/system)
install(FILES ${source}/deploy/kdtree.sysusers DESTINATION lib/sysusers.d RENAME kdtree.conf)

# The client library, as kdtree::client. Its header finds base/ beside itself.
foreach(part base client files proto tls)
  set_target_properties(kdtree_${part} PROPERTIES EXPORT_NAME ${part})
  install(TARGETS kdtree_${part} EXPORT kdtree-targets
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()
target_compile_features(kdtree_client INTERFACE cxx_std_17)
# So that it can also become part of a shared library.
set_target_properties(kdtree_client kdtree_files kdtree_proto kdtree_tls
                      PROPERTIES POSITION_INDEPENDENT_CODE ON)
install(FILES ${source}/client/client.h DESTINATION ${header_dir})
install(FILES ${source}/base/tls.h DESTINATION ${header_dir}/base)
install(FILES
  ${source}/proto/kdtree/v1/inference.proto
  ${source}/proto/kdtree/v1/load.proto
  ${PROJECT_BINARY_DIR}/proto/kdtree/v1/inference.grpc.pb.h
  ${PROJECT_BINARY_DIR}/proto/kdtree/v1/inference.pb.h
  DESTINATION ${header_dir}/v1)
install(EXPORT kdtree-targets NAMESPACE kdtree:: DESTINATION ${cmake_dir})
write_basic_package_version_file(kdtree-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES kdtree-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/kdtree-config-version.cmake
        DESTINATION ${cmake_dir})

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The kdtree developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Inference server for Kimi K2.x with tree speculation")
set(CPACK_PACKAGE_DESCRIPTION
    "The daemon, its command-line client, the C++ client library and an example model.")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/package)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE zstd)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "systemd-standalone-sysusers | systemd")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    "libabsl-dev, libgrpc++-dev, libprotobuf-dev, libssl-dev, protobuf-compiler-grpc")
if(KDTREE_CUDA)
  # Not required, because CUDA need not come from packages.
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS
      "libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR}, libnccl2 (>= 2.28)")
endif()
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA
    ${CMAKE_CURRENT_SOURCE_DIR}/postinst ${CMAKE_CURRENT_SOURCE_DIR}/postrm
    ${CMAKE_CURRENT_SOURCE_DIR}/prerm)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
