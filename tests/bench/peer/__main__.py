"""Times kdtree's rank step and the peer's on this GPU, whole and op by op.

It needs an H200's memory, nvcc, and the packages that tests/bench/peer/README.md names.
"""

import argparse
import json
from importlib.metadata import version
from pathlib import Path

import torch

from tests.bench.peer import measure, ours, report, shapes
from tests.bench.peer.report import Case

CONTEXT = 1024
DECODE_OPS = [
    "project",
    "attend",
    "attention alone",
    "output",
    "moe",
    "experts alone",
    "head",
    "step",
]
LONG_CONTEXTS = {1: [8192, 131072], 32: [8192]}  # By streams.
PROMPT = Case("moe", rows=8192, context=0)
PACKAGES = ["sglang", "sglang-kernel", "flashinfer-python", "humming-kernels", "torch"]


def cases(streams: list[int]) -> list[Case]:
    found = [Case(op, rows, CONTEXT) for rows in streams for op in DECODE_OPS]
    for rows, contexts in LONG_CONTEXTS.items():
        found += [Case(op, rows, c) for c in contexts for op in ("attend", "attention alone")]
    return [*found, PROMPT, PROMPT._replace(op="experts alone")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.bench.peer", description=__doc__)
    add = parser.add_argument
    add("--bench", type=Path, default="build/bin/kdtree-bench", help="default: %(default)s")
    add("--streams", type=int, nargs="+", default=[1, 8, 32, 128], help="default: %(default)s")
    add("--without", nargs="+", default=[], metavar="KERNEL", help="leave out these of the peer's")
    add("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    flags = parser.parse_args()

    # Ours go first: the GPU cannot hold both models.
    our_times = ours.decode(flags.bench, flags.streams, CONTEXT) | ours.prompt(flags.bench, PROMPT)
    for streams, contexts in LONG_CONTEXTS.items():
        our_times |= ours.attention(flags.bench, streams, contexts)
    device = torch.cuda.get_device_name()
    versions = {package: version(package) for package in PACKAGES}
    peer_times = measure.measure(cases(flags.streams), shapes.LAYERS, flags.without)

    lines = [report.line(c, our_times.get(c), peer_times.get(c)) for c in cases(flags.streams)]
    print(f"{device};", ", ".join(f"{name} {number}" for name, number in versions.items()))
    print(report.table(lines))
    if flags.json:
        figures = {"device": device, "packages": versions, "results": lines}
        flags.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
