#!/usr/bin/env bash
# Runs every test and benchmark that needs a GPU, on the first that is visible. On an H200 that
# takes about 14 minutes. It builds nothing, so the build may come from another machine.
#
# Usage: scripts/gpu-tests.sh [all | PART...]
#
#   soak        five minutes of mixed requests on four ranks; `tests` runs beside it
#   tests       the C++ suites, the self-check, compute-sanitizer and the end-to-end tests
#   benchmarks  those of kdtree-bench that take seconds; from here on, one job at a time
#   long        prompts of 32,768 tokens and more
#   product     `kdtree bench` against the projection's server; needs KDTREE_CONFORMANCE_DATA
#   peer        the peers' kernels beside ours; needs the packages of tests/bench/peer/README.md
#
#   BUILD_DIR   holds bin/, test-bin/, kdtr/ and *.binpb (default: build)
#   LOG_DIR     gets each job's log and the benchmarks' JSON (default: BUILD_DIR/gpu-tests)
#   PYTHON      has requirements-dev.txt (default: .venv's, or else python3); a test
#               whose package is missing skips
#   PEER_PYTHON has the peers' packages (default: BUILD_DIR/peer's, or else PYTHON)
#   TIME_LIMIT  seconds for each job (default: 600)
#   SOAK_SECONDS  how long the soak sends requests (default: 300)
#   ONLY, SKIP  regular expressions for the names of the jobs to run, and to leave out
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
build=$(realpath "${BUILD_DIR:-$root/build}")
logs=$(realpath -m "${LOG_DIR:-$build/gpu-tests}")
python=${PYTHON:-$(command -v "$root/.venv/bin/python" || echo python3)}
peer_python=${PEER_PYTHON:-$(command -v "$build/peer/bin/python" || echo "$python")}
data=$(realpath -m "${KDTREE_CONFORMANCE_DATA:-$root/../shared/data}")
gpus=${CUDA_VISIBLE_DEVICES:-0}
PATH=$PATH:/usr/local/cuda/bin
export KDTREE_SOURCE_DIR=$root KDTREE_KDTR_DIR=$build/kdtr KDTREE_BIN_DIR=$build/bin
export KDTREE_CONFORMANCE_DATA=$data CUDA_VISIBLE_DEVICES=${gpus%%,*} PYTHONUNBUFFERED=1
all_parts=(soak tests benchmarks long product peer)
names=()
running=()

# The end-to-end tests, by the job that runs them. Any that is not listed goes to e2e-server.
declare -A e2e_files=(
  [speculation]="speculation drafter"
  [models]="formats fp8_cache conformance"
  [answers]="constraints prompt_logprobs chat"
  [life]="startup shutdown self_check"
  [ranks]="ranks supervision"
  [dealt]="dealt_cache"
  # `make test` runs these. No device makes a difference but to the soak, which is a part here.
  [none]="api_keys bench client deploy dry_run hub_cache limits log machines make manual metrics
          openai package soak templates time_product tls tokenizer_json"
)

fail() {
  echo "$1" >&2
  exit 2
}

is_wanted() { [[ $1 =~ ${ONLY:-.} && ! $1 =~ ${SKIP:-^$} ]]; }

# start NAME COMMAND...: runs it in the background, unless it is filtered out.
start() {
  local name=$1
  shift
  is_wanted "$name" || return 0
  names+=("$name")
  (
    began=$SECONDS status=0
    timeout --kill-after=5 "${TIME_LIMIT:-600}" "$@" &>"$logs/$name.log" || status=$?
    echo "$status $((SECONDS - began))" >"$logs/$name.status"
    echo "$name ended with status $status after $((SECONDS - began)) s"
  ) &
  running+=($!)
}

# Waits for all but the soak.
finish() {
  ((${#running[@]} == 0)) || wait "${running[@]}"
  running=()
}

# alone NAME COMMAND...: gives it the GPU to itself.
alone() {
  wait
  start "$@"
  wait
  running=()
}

# skip NAME REASON
skip() {
  is_wanted "$1" || return 0
  names+=("$1")
  echo "SUMMARY: $2" >"$logs/$1.log"
  echo "skipped 0" >"$logs/$1.status"
}

# sanitize TOOL FILTER [OPTION...]
sanitize() {
  start "$1" compute-sanitizer --tool "$1" --error-exitcode 1 "${@:3}" \
    "$build/test-bin/kernels_test" --gtest_filter="$2"
}

# e2e JOB
e2e() {
  local name files=()
  if [[ $1 == server ]]; then
    files=(tests/e2e)
    for name in ${e2e_files[*]}; do files+=("--ignore=tests/e2e/test_$name.py"); done
  else
    for name in ${e2e_files[$1]}; do files+=("tests/e2e/test_$name.py"); done
  fi
  start "e2e-$1" "$python" -m pytest -p no:cacheprovider --device cuda "${files[@]}"
}

run_soak() {
  start soak "$python" tests/e2e/soak.py --seconds "${SOAK_SECONDS:-300}" --example \
    --device cuda --tensor-parallel-size 4 --share-gpu
  running=()
}

run_tests() {
  local program listed job
  for program in "$build"/test-bin/*; do
    # A program that cannot even list its tests is started, to fail by name.
    listed=$("$program" --gtest_list_tests --gtest_filter='*Cuda*' 2>&1) || listed=Cuda
    if [[ $listed == *Cuda* ]]; then
      start "$(basename "$program")" "$program" --gtest_filter='*Cuda*'
    fi
  done
  start self-check "$build/bin/kdtree-server" --self-check --device cuda \
    --tensor-parallel-size 2 --share-gpu
  sanitize memcheck 'Cuda/OpsTest.*:Cuda/SmallShapeTest.*'
  # Left out: the cases that call cuBLAS, whose own kernels racecheck reports.
  sanitize racecheck 'Cuda/SmallShapeTest.*:-*InPrefill*:*LongRows*:*MlaOf*'
  for job in speculation models answers life server; do e2e $job; done
  finish
  # Up to eight processes that spin would starve the other tests.
  e2e ranks
  finish
  e2e dealt
  # Their ranks spin, and their waits are short.
  alone all-reduce "$build/test-bin/collectives_test" --gtest_filter='ChurnTest.*:AbsentRankTest.*'
  # It reads the free memory.
  alone memory-plan "$build/test-bin/ranks_test" --gtest_filter='K26PlanTest.*'
}

# bench NAME ARGUMENT...
bench() { alone "bench-$1" "$build/bin/kdtree-bench" --json "$logs/bench-$1.json" "${@:2}"; }

run_benchmarks() {
  local command link tokenizer=()
  for command in $("$build/bin/kdtree-bench" --help |
    sed -n '/needs no GPU/d; /^Subcommands:/,$ s/^  \([a-z-]\+\) .*/\1/p'); do
    [[ $command =~ ^(speculation|constrained|long-.*)$ ]] || bench "$command" "$command"
  done
  if [[ -d $data/tokenizer ]]; then tokenizer=(--tokenizer "$data/tokenizer"); fi
  bench constrained constrained "${tokenizer[@]}"
  for link in none nvlink pcie; do
    bench "rank-step-$link" --link $link rank-step --streams 1,8,32
    [[ $link == none ]] || bench "speculation-$link" --link $link speculation --drafts 128
    [[ $link == nvlink ]] || bench "unhidden-$link" --link $link --no-read-ahead rank-step --streams 1
  done
  bench drafting-nvlink --link nvlink drafting
  bench rank-step-tree rank-step --budget 7 --streams 1,8,32
  # On both sides of the sizes at which kernels change.
  bench rank-step-rows rank-step --steps 8 --streams "$(seq -s, 10),12,15,16,17,20,24,31,32,33,40" \
    --streams 48,63,64,65,80,96,127,128,129,132,133,160,192,255,256
  bench attention-fp8 attention --fp8
  bench drafting-fp8 drafting --fp8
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

run_product() {
  if [[ -d $data/tokenizer ]]; then
    alone bench-product "$python" tests/e2e/time_product.py --json "$logs/bench-product.json"
  else
    skip bench-product "Kimi's tokenizer is not in $data/tokenizer"
  fi
}

run_peer() {
  if "$peer_python" -c 'import importlib.metadata as m; m.version("sglang-kernel")' 2>/dev/null; then
    alone bench-peer "$peer_python" -m tests.bench.peer --bench "$build/bin/kdtree-bench" \
      --json "$logs/bench-peer.json"
  else
    skip bench-peer "$peer_python lacks the packages of tests/bench/peer/README.md"
  fi
}

summarize() {
  local name status seconds verdict failed=0 lines=()
  for name in "${names[@]}"; do
    read -r status seconds <"$logs/$name.status"
    rm "$logs/$name.status"
    case $status in
      0) verdict=ok ;;
      skipped) verdict=SKIPPED ;;
      124 | 137) verdict="TIMED OUT" ;;
      *) verdict=FAILED ;;
    esac
    [[ $verdict =~ ok|SKIPPED ]] || failed=1
    if [[ $verdict != SKIPPED && ($verdict != ok || $name =~ ^bench-|^soak) ]]; then
      printf '\n== %s\n%s\n' "$name" "$(tail -n 45 "$logs/$name.log")"
    fi
    # The counts of GoogleTest, pytest and compute-sanitizer.
    lines+=("$(printf '%-24s %-9s %4d s  %s' "$name" "$verdict" "$seconds" "$(
      grep -aE '^\[  (PASSED |SKIPPED|FAILED ) \] [0-9]+ test|^=.* (passed|failed)|SUMMARY' \
        "$logs/$name.log" | tr -d '=' | tr -s '\n ' ' '
    )")")
  done
  printf '%s\n' "" "${lines[@]}" "It took $SECONDS s. Logs are in $logs"
  return $failed
}

[[ ${*:-all} != all ]] || set -- "${all_parts[@]}"
for part; do
  [[ " ${all_parts[*]} " == *" $part "* ]] || fail "Usage: $0 [all | PART...], of: ${all_parts[*]}"
done
# Without a GPU the tests would skip, and so pass.
nvidia-smi -L || fail "No NVIDIA GPU is usable on this machine."
mkdir -p "$logs"
cd "$root"
for part in "${all_parts[@]}"; do
  if [[ " $* " == *" $part "* ]]; then "run_$part"; fi
done
wait
((${#names[@]} > 0)) || fail "No job matches ONLY and SKIP."
summarize
