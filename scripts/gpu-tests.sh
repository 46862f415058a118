#!/usr/bin/env bash
# Runs the tests that need a GPU side by side, then the benchmarks one at a time.
# It builds nothing, so the build may come from another machine.
#
# Usage: scripts/gpu-tests.sh [tests] [benchmarks] [long] [soak]    (default: the first two)
#
# `long` times prompts of 100,000 tokens and more, which takes minutes.
#
#   BUILD_DIR   holds bin/, test-bin/, kdtr/ and *.binpb (default: build)
#   LOG_DIR     gets each job's log and the benchmarks' JSON (default: BUILD_DIR/gpu-tests)
#   PYTHON      has pytest and grpcio (default: .venv's, or else python3)
#   TIME_LIMIT  seconds for each job (default: 600)
#   SOAK_SECONDS  how long the soak sends requests (default: 300)
#   ONLY, SKIP  regular expressions for the names of the jobs to run, and to leave out
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
build=$(realpath "${BUILD_DIR:-$root/build}")
logs=$(realpath -m "${LOG_DIR:-$build/gpu-tests}")
python=${PYTHON:-$(command -v "$root/.venv/bin/python" || echo python3)}
PATH=$PATH:/usr/local/cuda/bin
export KDTREE_SOURCE_DIR=$root KDTREE_KDTR_DIR=$build/kdtr KDTREE_BIN_DIR=$build/bin
export PYTHONUNBUFFERED=1
names=()

fail() {
  echo "$1" >&2
  exit 2
}

# start NAME COMMAND...: runs it in the background, unless it is filtered out.
start() {
  local name=$1
  shift
  [[ $name =~ ${ONLY:-.} && ! $name =~ ${SKIP:-^$} ]] || return 0
  names+=("$name")
  (
    SECONDS=0 status=0
    timeout --kill-after=5 "${TIME_LIMIT:-600}" "$@" &>"$logs/$name.log" || status=$?
    echo "$status $SECONDS" >"$logs/$name.status"
  ) &
}

# sanitize TOOL FILTER [OPTION...]
sanitize() {
  start "$1" compute-sanitizer --tool "$1" --error-exitcode 1 "${@:3}" \
    "$build/test-bin/kernels_test" --gtest_filter="$2"
}

# e2e NAME EXPRESSION: the end-to-end tests whose names match.
e2e() {
  start "e2e-$1" "$python" -m pytest -p no:cacheprovider "$root/tests/e2e" --device cuda -k "$2"
}

run_tests() {
  local program listed
  for program in "$build"/test-bin/*; do
    # A program that cannot even list its tests is started, to fail by name.
    listed=$("$program" --gtest_list_tests --gtest_filter='*Cuda*' 2>&1) || listed=Cuda
    if [[ $listed == *Cuda* ]]; then
      start "$(basename "$program")" "$program" --gtest_filter='*Cuda*'
    fi
  done
  start self-check "$build/bin/kdtree-server" --self-check --device cuda
  sanitize memcheck 'Cuda/OpsTest.*:Cuda/SmallShapeTest.*'
  # Left out: the cases that call cuBLAS, whose own kernels racecheck reports, and those where it
  # takes for a race that one lane arrives at a barrier for its whole warp.
  sanitize racecheck 'Cuda/SmallShapeTest.*:-*InPrefill*:*LongRows*:*MlaAttend*:*MlaOf*:*WideExperts*'
  local models='test_formats or test_fp8_cache' answers='test_constraints or test_prompt_logprobs'
  local ranks='test_ranks or test_supervision or test_dealt_cache'
  e2e speculation test_speculation
  e2e models "$models"
  e2e answers "$answers"
  e2e server "not (test_speculation or $models or $answers or $ranks)"
  wait
  # Processes that spin on a shared GPU would starve the other tests.
  e2e ranks "$ranks"
  wait
  # Their ranks spin, and their waits are short, so they need the GPU to themselves.
  start all-reduce "$build/test-bin/collectives_test" --gtest_filter='ChurnTest.*:AbsentRankTest.*'
  wait
  # It reads the free memory, so it needs the GPU to itself.
  start memory-plan "$build/test-bin/ranks_test" --gtest_filter='K26PlanTest.*'
  wait
}

# bench NAME ARGUMENT...
bench() {
  start "bench-$1" "$build/bin/kdtree-bench" --json "$logs/bench-$1.json" "${@:2}"
  wait
}

run_benchmarks() {
  local help command link
  help=$("$build/bin/kdtree-bench" --help)
  for command in $(sed -n '/^Subcommands:/,$ s/^  \([a-z-]\+\) .*/\1/p' <<<"$help"); do
    # A projection needs a link.
    [[ $command == speculation || $command == long-* ]] || bench "$command" "$command"
  done
  for link in nvlink pcie; do
    bench "speculation-$link" --link "$link" speculation
    bench "drafting-$link" --link "$link" drafting
    bench "rank-step-$link" --link "$link" rank-step --streams 1,8,32
  done
  bench rank-step-tree rank-step --budget 7 --streams 1,8,32
  local tokenizer=${KDTREE_CONFORMANCE_DATA:-$root/../shared/data}/tokenizer
  if [[ -d $tokenizer ]]; then bench constrained-kimi constrained --tokenizer "$tokenizer"; fi
  bench rank-step-unhidden --link pcie --no-read-ahead rank-step --streams 1
  bench attention-fp8 attention --fp8
  bench attention-tree attention --rows 8
  bench attention-dealt --link none attention --dealt
  bench prefill-pcie --link pcie prefill --tokens 8192
}

run_long() {
  bench long-prefill prefill --tokens 32768,131072
  bench long-conversation long-conversation
  bench long-prompt long-prompt
  bench long-full-context long-prompt --tokens 262143 --streams 0
}

run_soak() {
  start soak "$python" "$root/tests/e2e/soak.py" --seconds "${SOAK_SECONDS:-300}" --example \
    --device cuda --tensor-parallel-size 4 --share-gpu
  wait
}

summarize() {
  local name status seconds verdict failed=0 lines=()
  for name in "${names[@]}"; do
    read -r status seconds <"$logs/$name.status"
    rm "$logs/$name.status"
    case $status in
      0) verdict=ok ;;
      124 | 137) verdict="TIMED OUT" ;;
      *) verdict=FAILED ;;
    esac
    ((status == 0)) || failed=1
    if ((status != 0)) || [[ $name == bench-* ]]; then
      printf '\n== %s\n%s\n' "$name" "$(tail -n 25 "$logs/$name.log")"
    fi
    # The counts of GoogleTest, pytest and compute-sanitizer.
    lines+=("$(printf '%-24s %-9s %4d s  %s' "$name" "$verdict" "$seconds" "$(
      grep -aE '^\[  (PASSED |SKIPPED|FAILED ) \] [0-9]+ test|^=.* (passed|failed)|SUMMARY' \
        "$logs/$name.log" | tr -d '=' | tr -s '\n ' ' '
    )")")
  done
  printf '%s\n' "" "${lines[@]}" "Logs are in $logs"
  return $failed
}

(($# > 0)) || set -- tests benchmarks
for part; do
  [[ $part =~ ^(tests|benchmarks|long|soak)$ ]] ||
    fail "Usage: $0 [tests] [benchmarks] [long] [soak]"
done
# Without a GPU the tests would skip, and so pass.
nvidia-smi -L || fail "No NVIDIA GPU is usable on this machine."
mkdir -p "$logs"
for part; do "run_$part"; done
((${#names[@]} > 0)) || fail "No job matches ONLY and SKIP."
summarize
