kdtree_test(grammar_test
  SOURCES guide_test.cc schema_test.cc speculation_test.cc
  LIBRARIES kdtree_engine kdtree_grammar kdtree_schedule)
