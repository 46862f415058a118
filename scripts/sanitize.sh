#!/usr/bin/env bash
# Builds the threaded tests of the server and the scheduler in DIR, and runs them.
#
# Usage: scripts/sanitize.sh DIR address,undefined|thread
set -euo pipefail

dir=$(realpath -m "$1")
cd "$(dirname "$0")/.."
cmake -S . -B "$dir" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
  -DKDTREE_CUDA=OFF -DKDTREE_SANITIZE="$2"
cmake --build "$dir" --target schedule_test server_test

export UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS="halt_on_error=1 suppressions=tests/server/tsan.supp"
# A thousand rounds of random traffic would take minutes here.
"$dir/test-bin/schedule_test" --gtest_brief=1 --gtest_filter='-*.RandomTraffic*'
"$dir/test-bin/server_test" --gtest_brief=1
