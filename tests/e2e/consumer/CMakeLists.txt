# A project of somebody else's, which uses the installed client library.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(kdtree 0.1 REQUIRED)

add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE kdtree::client)
