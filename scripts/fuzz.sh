#!/usr/bin/env bash
# Fuzzes each named parser, or all, for some seconds of CPU time, and fails if one
# crashes. `make fuzz` builds the targets and runs this. DIR keeps each parser's corpus
# and log, and the inputs that crashed: give one to its target to see the fault again.
#
# Usage: scripts/fuzz.sh DIR SECONDS [kdtr] [reply] [request] [safetensors] [tokenizer]
set -euo pipefail

dir=$(realpath "$1")
seconds=$2
shift 2
if (($# == 0)); then set -- kdtr reply request safetensors tokenizer; fi
cd "$(dirname "$0")/.."
.venv/bin/python -B -m tests.fuzz.seeds "$dir/corpus"

# Some targets write a file for each input, and are stopped before they can remove it.
TMPDIR=$(mktemp -d -p /dev/shm)
export TMPDIR
trap 'rm -r "$TMPDIR"' EXIT

# libFuzzer's own limit is on the clock, which says little on a busy machine.
cpu_seconds() { ps -o cputimes= -p "$1" | tr -d ' '; }

failed=0
for parser in "$@"; do
  log=$dir/$parser.log
  words=$dir/corpus/$parser.dict
  [[ -e $words ]] || words=
  "$dir/bin/${parser}_fuzzer" -artifact_prefix="$dir/$parser-" ${words:+"-dict=$words"} \
    -print_final_stats=1 -max_len=8192 -rss_limit_mb=4096 "$dir/corpus/$parser" &>"$log" &
  fuzzer=$!
  used=0
  while now=$(cpu_seconds $fuzzer); do
    used=$now
    if ((used >= seconds)); then kill -USR1 $fuzzer; fi  # It prints its figures and exits.
    sleep 1
  done
  outcome="no fault"
  wait $fuzzer || { outcome="FAILED, see $log" && failed=1; }
  echo "$parser: $used CPU seconds, $(awk '/executed_units/ {print $2}' "$log") inputs, $outcome"
done
exit $failed
