"""Plots the steps that `python -m tests.bench.peer --json FIGURES` measured, and their floor.

Usage: python -m tests.bench.plot_steps FIGURES PICTURE    (needs Matplotlib)
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    figures, picture = sys.argv[1:]
    run = json.loads(Path(figures).read_text())
    steps = [line for line in run["results"] if line["op"] == "step"]
    rows = [step["rows"] for step in steps]

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for recorded, style, label in (
        (False, "s-", "SGLang's kernels"),
        (True, "x", "SGLang's kernels, in an earlier run"),
    ):
        peer = {
            step["rows"]: step["peer"]["us"] / 1e3
            for step in steps
            if step["peer"] and step["peer"]["recorded"] == recorded
        }
        if peer:
            axes.plot(list(peer), list(peer.values()), style, color="tab:orange", label=label)
    ours = [step["kdtree"]["us"] / 1e3 for step in steps]
    axes.plot(rows, ours, ".-", color="tab:blue", label="kdtree")
    floor = [step["floor_us"] / 1e3 for step in steps]
    axes.plot(rows, floor, "--", color="gray", label="Memory floor")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set_ylim(bottom=0)
    axes.set(xlabel="Rows", ylabel="Step, ms", title=f"One rank of Kimi K2.6, {run['device']}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
