kdtree_test(load_test SOURCES measure_test.cc workload_test.cc LIBRARIES kdtree_load_test)
