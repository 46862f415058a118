"""Every kernel in plain FP32 PyTorch, to check the peer's against."""

import torch
from torch import Tensor
from torch.nn import functional

from tests.bench.peer import shapes
from tests.bench.peer.data import GPU, Batch, Int4
from tests.bench.peer.step import Kernels


def exact_linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x.float(), weight.float())


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return exact_linear(x, weight).bfloat16()


def norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), gain.shape, gain.float(), shapes.EPSILON).bfloat16()


def add_norm(x: Tensor, residual: Tensor, gain: Tensor) -> None:
    x.copy_(norm(residual.add_(x), gain))


def rotate(batch: Batch, queries: Tensor, keys: Tensor) -> None:
    turn = torch.complex(*batch.cos_sin[batch.positions, None].chunk(2, dim=-1))
    for x in (queries, keys):
        pairs = torch.complex(x[..., 0::2].float(), x[..., 1::2].float())
        x.copy_(torch.view_as_real(pairs * turn).flatten(-2))


def store(cache: Tensor, cells: Tensor, latent: Tensor, key: Tensor) -> None:
    cache[cells] = torch.cat([latent, key], dim=1)


def activate(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (functional.silu(gate) * up).bfloat16()


def route(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    ids = (scores + bias).topk(shapes.TOP_K).indices
    weights = scores.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) * shapes.ROUTED_SCALE, ids.int()


def combine(batch: Batch, terms: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    routed = torch.einsum("rk,rkh->rh", weights, terms.view(*weights.shape, -1).float())
    return (routed if shared is None else routed + shared).bfloat16()


def expand(matrices: Int4, expert: int) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=GPU)
    nibbles = matrices.codes[expert, ..., None] >> shifts & 15
    groups = (nibbles - 8).view(matrices.rows, -1, shapes.INT4_GROUP)
    return (groups * matrices.scales[expert, ..., None].float()).flatten(1)


class Experts:
    def pack(self, matrices: Int4) -> Int4:
        return matrices

    def __call__(self, x: Tensor, up: Int4, down: Int4, weights: Tensor, ids: Tensor) -> Tensor:
        terms = x.new_empty(ids.numel(), shapes.HIDDEN)
        for expert in ids.unique().tolist():
            (routes,) = torch.where(ids.flatten() == expert)
            activated = activate(linear(x[routes // shapes.TOP_K], expand(up, expert)))
            terms[routes] = linear(activated, expand(down, expert))
        return terms


def kernels(batch: Batch) -> Kernels:
    def attention(absorbed: Tensor, rotated: Tensor, cache: Tensor) -> Tensor:
        cells = cache[batch.cells].float()
        scores = torch.cat([absorbed, rotated], dim=2).float() @ cells.mT * shapes.ATTENTION_SCALE
        return (scores.softmax(2) @ cells[..., : shapes.LATENT]).bfloat16()

    return Kernels(
        norm=norm,
        add_norm=add_norm,
        rotate=rotate,
        store=store,
        activate=activate,
        route=route,
        combine=combine,
        qkv=linear,
        query_up=linear,
        output=linear,
        router=exact_linear,
        shared_up=linear,
        shared_down=linear,
        attention=attention,
        experts=Experts(),
    )
