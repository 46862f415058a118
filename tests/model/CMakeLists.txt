set(models_dir ${PROJECT_BINARY_DIR}/kdtr/model)
set(expected ${models_dir}/deep/expected.kdtr ${models_dir}/wide/expected.kdtr)
add_custom_command(
  OUTPUT ${expected}
  COMMAND ${PROJECT_SOURCE_DIR}/.venv/bin/python -B -m tests.refs.model ${models_dir}
  DEPENDS ../refs/kdtr.py ../refs/model.py
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Writing tiny checkpoints and what NumPy computes with them")

kdtree_test(model_test
  SOURCES dealt_test.cc halves_test.cc harness.cc host_tier_test.cc loader_test.cc
          real_shape_test.cc reference_test.cc step_test.cc ${expected}
  LIBRARIES kdtree_cpu kdtree_cuda kdtree_kdtr kdtree_step kdtree_thread_rendezvous spdlog::spdlog)
