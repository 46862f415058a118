"""The peer's step, in the order and on the streams of SGLang's model, over any set of kernels."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from tests.bench.peer.data import Batch, Int4, Layer, Model
from tests.bench.peer.shapes import HEAD_DIM, HEADS, LATENT, QUERY_RANK, ROTARY

Linear = Callable[[Tensor, Tensor], Tensor]
# From the two parts of the queries, and a cache, to [rows, HEADS, LATENT].
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Experts(Hashable, Protocol):
    def pack(self, matrices: Int4) -> Int4:
        """Moves the bytes into this kernel's layout. Random ones need that only to be checked."""

    def __call__(self, x: Tensor, up: Int4, down: Int4, weights: Tensor, ids: Tensor) -> Tensor:
        """Each route's unweighted output: [rows * TOP_K, HIDDEN]."""


@dataclass(frozen=True)
class Kernels:
    norm: Callable[[Tensor, Tensor], Tensor]
    add_norm: Callable[[Tensor, Tensor, Tensor], None]  # Updates x and the residual.
    rotate: Callable[[Batch, Tensor, Tensor], None]
    store: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    activate: Callable[[Tensor], Tensor]
    route: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    combine: Callable[[Batch, Tensor, Tensor, Tensor | None], Tensor]
    qkv: Linear
    query_up: Linear
    output: Linear
    router: Linear  # To FP32.
    shared_up: Linear
    shared_down: Linear
    attention: Attention
    experts: Experts


@cache
def side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def beside(fork: torch.cuda.Event) -> Iterator[None]:
    """Runs its block beside all that was enqueued since `fork`, and joins it."""
    side_stream().wait_event(fork)
    try:
        with torch.cuda.stream(side_stream()):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(side_stream())


class Step:
    def __init__(self, kernels: Kernels, batch: Batch) -> None:
        self.k = kernels
        self.batch = batch
        self.routes: dict[Layer, tuple[Tensor, Tensor]] = {}  # The latest weights and experts.

    def project(self, layer: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
        k, batch = self.k, self.batch
        query, latent, key = k.qkv(x, layer.qkv).split([QUERY_RANK, LATENT, ROTARY], dim=1)
        fork = torch.cuda.current_stream().record_event()
        query = k.norm(query, layer.query_norm)
        with beside(fork):
            latent = k.norm(latent, layer.latent_norm)
        query = k.query_up(query, layer.query_up).view(batch.rows, HEADS, -1)
        plain, rotated = query.split([HEAD_DIM, ROTARY], dim=2)
        absorbed = torch.bmm(plain.transpose(0, 1), layer.key_up).transpose(0, 1)
        k.rotate(batch, rotated, key[:, None])
        k.store(batch.cache(layer), batch.last_cells, latent, key)
        return absorbed, rotated

    def attend(self, layer: Layer, absorbed: Tensor, rotated: Tensor) -> Tensor:
        latents = self.k.attention(absorbed, rotated, self.batch.cache(layer))
        values = latents.new_empty(self.batch.rows, HEADS, HEAD_DIM)
        torch.bmm(latents.transpose(0, 1), layer.value_up, out=values.transpose(0, 1))
        return values.flatten(1)

    def output(self, layer: Layer, attended: Tensor, residual: Tensor) -> Tensor:
        x = self.k.output(attended, layer.output)
        self.k.add_norm(x, residual, layer.ffn_norm)
        return x

    def moe(self, layer: Layer, x: Tensor, residual: Tensor) -> Tensor:
        k = self.k
        fork = torch.cuda.current_stream().record_event()
        weights, ids = self.routes[layer] = k.route(k.router(x, layer.router), layer.bias)
        terms = k.experts(x, *layer.experts, weights, ids)
        with beside(fork):
            shared = k.shared_down(k.activate(k.shared_up(x, layer.up)), layer.down)
        x = k.combine(self.batch, terms, weights, shared)
        k.add_norm(x, residual, layer.next_norm)
        return x

    def dense(self, layer: Layer, x: Tensor, residual: Tensor) -> Tensor:
        x = linear(self.k.activate(linear(x, layer.up)), layer.down)
        self.k.add_norm(x, residual, layer.next_norm)
        return x

    def logits(self, model: Model) -> Tensor:
        residual = embedding(self.batch.tokens, model.embedding)
        x = self.k.norm(residual, model.first_norm)
        for index, layer in enumerate(model.layers):
            x = self.output(layer, self.attend(layer, *self.project(layer, x)), residual)
            x = (self.moe if index else self.dense)(layer, x, residual)
        return linear(x, model.head)

    def distinct_experts(self) -> float:
        """The mean over layers."""
        chosen = torch.stack([ids.flatten() for _, ids in self.routes.values()]).sort().values
        return 1 + float((chosen.diff() != 0).sum()) / len(chosen)
