add_library(kdtree_check STATIC checks.cc compare.cc dense.cc draft.cc mla.cc moe.cc prompt.cc ranks.cc
            rig.cc run.cc sample.cc scene.cc step.cc tree.cc trial.cc)
target_link_libraries(kdtree_check PUBLIC kdtree_base PRIVATE kdtree_cpu kdtree_threads)
