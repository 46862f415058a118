"""Our side of each case, from kdtree-bench."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tests.bench.peer.report import Case, OurTime


def run(program: Path, command: str, **flags: int | list[int]) -> list[dict[str, Any]]:
    arguments = [
        f"--{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in flags.items()
    ]
    with tempfile.NamedTemporaryFile() as figures:
        subprocess.run(
            [program, "--json", figures.name, command, *arguments],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return list(json.load(figures)["results"])


def decode(program: Path, streams: list[int], context: int) -> dict[Case, OurTime]:
    times = {}
    for step in run(program, "rank-step", streams=streams, context=context):
        times[Case("step", int(step["streams"]), context)] = OurTime(
            step["step_ms"] * 1e3, step["experts"], step["floor_ms"] * 1e3
        )
    for ops in run(program, "ops", streams=streams, context=context):
        for op in ("project", "attend", "output", "moe", "head"):
            experts = ops["experts"] if op == "moe" else None
            times[Case(op, int(ops["rows"]), context)] = OurTime(ops[f"{op}_us"], experts)
    return times


def attention(program: Path, streams: int, contexts: list[int]) -> dict[Case, OurTime]:
    return {
        Case("attend", streams, int(result["context"])): OurTime(result["layer_us"])
        for result in run(program, "attention", streams=streams, contexts=contexts)
    }


def prompt(program: Path, case: Case) -> dict[Case, OurTime]:
    (result,) = run(program, "prompt-moe", rows=case.rows)
    return {case: OurTime(result["moe_us"], result["experts"])}
