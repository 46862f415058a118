"""Checks and times the peer's kernels in CUDA graphs, and keeps the fastest for each place."""

import copy
import dataclasses
import statistics
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tests.bench.peer import candidates, reference
from tests.bench.peer.data import Batch, Layer, Model
from tests.bench.peer.report import Case, PeerTime
from tests.bench.peer.shapes import PAGE_TOKENS
from tests.bench.peer.step import Experts, Kernels, Step

# The most that an output may differ from the reference's, as a share of its length.
TOLERANCE = 0.02
REPLAYS = 9
# Layers enough to keep a prompt's experts, or a long context, from the L2 cache.
FEW_LAYERS = 6
LONG_CONTEXT = 1 << 17  # Tokens, over all streams.

# For each op, the fields of Kernels that are chosen by its time.
PLACES = {
    "project": ["qkv", "query_up"],
    "attend": ["attention"],
    "output": ["output"],
    "moe": ["experts", "router", "shared_up", "shared_down"],
}


@contextmanager
def failing_alone(what: str) -> Iterator[None]:
    """The peers' packages raise errors of every kind, and one kernel's should not end the run."""
    try:
        yield
    except Exception as error:
        print(f"Left out {what}: {type(error).__name__}: {error}", file=sys.stderr)


def time_in_graph(work: Callable[[], object]) -> float:
    """The median microseconds of a replay, with the next one always queued."""
    graph = torch.cuda.CUDAGraph()
    work()
    graph.capture_begin()
    try:
        work()
    finally:
        graph.capture_end()
    marks = []
    for _ in range(REPLAYS + 1):
        graph.replay()
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return statistics.median(float(a.elapsed_time(b)) for a, b in pairwise(marks)) * 1e3


@cache
def packed(experts: Experts, layer: Layer) -> Layer:
    layer = copy.copy(layer)
    up, down = layer.experts
    layer.experts = (experts.pack(up), experts.pack(down))
    return layer


class Bench:
    """The peer on one batch. An op is timed over all of `layers`, so that its weights are cold."""

    def __init__(self, layers: list[Layer], batch: Batch, without: Collection[str]) -> None:
        self.layers = layers
        self.batch = batch
        self.without = without
        self.rivals = candidates.rivals(batch, layers[0])
        self.reference = reference.kernels(batch)
        self.wanted: dict[str, list[Tensor]] = {}
        self.residual = batch.x.clone()
        # By place: the kernels that passed the check, and the name and kernel of the fastest.
        self.working: dict[str, dict[str, Any]] = {}
        self.best: dict[str, tuple[str, Any]] = {}

    def kernels(self, chosen: dict[str, tuple[str, Any]]) -> Kernels:
        """A product that is not chosen yet is cuBLAS's."""
        fields = dict(candidates.UNRIVALLED)
        for place, rivals in self.rivals.items():
            if place in chosen:
                fields[place] = chosen[place][1]
            elif "cublas" in rivals:
                fields[place] = rivals["cublas"]()
        return dataclasses.replace(self.reference, **fields)

    def run(self, op: str, step: Step, layer: Layer) -> list[Tensor]:
        batch = self.batch
        match op:
            case "project":
                return list(step.project(layer, batch.x))
            case "attend":
                return [step.attend(layer, *batch.queries)]
            case "output":
                return [step.output(layer, batch.attended, self.residual), self.residual]
            case _:
                return [step.moe(layer, batch.x, self.residual), self.residual]

    def outputs(self, op: str, kernels: Kernels) -> list[Tensor]:
        """All that `op` writes in one layer."""
        batch, layer = self.batch, self.layers[0]
        self.residual.copy_(batch.x.flip(1) / 8)
        if op == "moe":
            layer = packed(kernels.experts, layer)
        if op == "project":
            batch.cache(layer)[batch.last_cells] = 0
        written = self.run(op, Step(kernels, batch), layer)
        if op == "project":
            written.append(batch.cache(layer)[batch.last_cells])
        return [values.float() for values in written]

    def check(self, op: str, kernels: Kernels) -> float:
        if op not in self.wanted:
            self.wanted[op] = self.outputs(op, self.reference)
        pairs = zip(self.outputs(op, kernels), self.wanted[op], strict=True)
        error = float(torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max())
        if not error <= TOLERANCE:
            raise ValueError(f"its output is {error:.1%} from PyTorch's")
        return error

    def over_layers(self, work: Callable[[Layer], object]) -> float:
        def all_layers() -> None:
            for layer in self.layers:
                work(layer)

        return time_in_graph(all_layers) / len(self.layers)

    def trial(self, op: str, chosen: dict[str, tuple[str, Any]]) -> PeerTime:
        step = Step(self.kernels(chosen), self.batch)
        error = self.check(op, step.k)
        return PeerTime(
            us=self.over_layers(lambda layer: self.run(op, step, layer)),
            error=error,
            experts=step.distinct_experts() if step.routes else None,
            kernels=[chosen[place][0] for place in PLACES[op] if place in chosen],
        )

    def tune(self, op: str) -> PeerTime:
        """Tries the rivals for each of the op's places in turn, and keeps the fastest."""
        tried: dict[str, float] = {}
        for place in PLACES[op]:
            times = {}
            for name, make in self.rivals[place].items():
                if name in self.without:
                    continue
                with failing_alone(f"{name} as {place}, rows {self.batch.rows}"):
                    choice = (name, make())
                    times[choice] = self.trial(op, self.best | {place: choice})
                    tried[f"{place}: {name}"] = times[choice].us
            if not times:
                raise RuntimeError(f"no kernel for {place} works")
            self.working[place] = dict(times.keys())
            self.best[place], fastest = min(times.items(), key=lambda item: item[1].us)
        return dataclasses.replace(fastest, tried=tried)

    def attention_alone(self) -> PeerTime:
        name, attention = self.best["attention"]
        batch = self.batch
        us = self.over_layers(lambda layer: attention(*batch.queries, batch.cache(layer)))
        return PeerTime(us, kernels=[name])

    def experts_alone(self) -> PeerTime:
        """Sorting, both products, the activation and the sum, by each rival that worked."""
        batch = self.batch
        step = Step(self.kernels(self.best), batch)
        k = step.k
        for layer in self.layers:
            step.routes[layer] = k.route(k.router(batch.x, layer.router), layer.bias)

        def run(experts: Experts, layer: Layer) -> None:
            weights, ids = step.routes[layer]
            k.combine(batch, experts(batch.x, *layer.experts, weights, ids), weights, None)

        tried = {
            name: self.over_layers(partial(run, experts))
            for name, experts in self.working["experts"].items()
        }
        name = min(tried, key=tried.__getitem__)
        return PeerTime(tried[name], experts=step.distinct_experts(), kernels=[name], tried=tried)

    def head(self, model: Model) -> PeerTime:
        calls = 4
        us = time_in_graph(lambda: [linear(self.batch.x, model.head) for _ in range(calls)])
        return PeerTime(us / calls, kernels=["cublas"])

    def whole_step(self, model: Model) -> PeerTime:
        """The faster of a step with the fastest kernels and one with SGLang's defaults."""
        if missing := self.rivals.keys() - self.best.keys():
            raise RuntimeError(f"it has no kernel for {', '.join(sorted(missing))}")
        defaults = {place: next(iter(found.items())) for place, found in self.working.items()}
        times = {}
        for name, chosen in (("fastest", self.best), ("defaults", defaults)):
            step = Step(self.kernels(chosen), self.batch)
            if not step.logits(model).isfinite().all():
                raise ValueError("its logits are not finite")
            us = time_in_graph(partial(step.logits, model))
            times[name] = PeerTime(us, experts=step.distinct_experts(), kernels=[name])
        fastest = min(times.values(), key=lambda time: time.us)
        return dataclasses.replace(fastest, tried={name: time.us for name, time in times.items()})

    def measure(self, op: str, model: Model) -> PeerTime:
        """The ops in PLACES come before those that use their choices."""
        match op:
            case "attention alone":
                return self.attention_alone()
            case "experts alone":
                return self.experts_alone()
            case "head":
                return self.head(model)
            case "step":
                return self.whole_step(model)
            case _:
                return self.tune(op)


def measure(cases: list[Case], layers: int, without: Collection[str]) -> dict[Case, PeerTime]:
    """Leaves out the cases that fail. Those of one batch must be adjacent."""
    torch.manual_seed(1)
    # A graph cannot be captured on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    model = Model(layers)
    times = {}
    for (rows, context), group in groupby(cases, key=lambda case: (case.rows, case.context)):
        batch = Batch(rows, max(context, PAGE_TOKENS))
        few = batch.cells.numel() > LONG_CONTEXT
        timed_layers = model.layers[1 : 1 + FEW_LAYERS] if few else model.layers[1:]
        bench = Bench(timed_layers, batch, without)
        for case in group:
            with failing_alone(f"{case.op}, rows {rows}"):
                times[case] = bench.measure(case.op, model)
    return times
