"""SGLang's own kernels for a batch, and the rivals that may take each one's place."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from sglang.kernels.ops.activation.activation import silu_and_mul
from sglang.kernels.ops.attention.rope import apply_rope_inplace
from sglang.kernels.ops.gemm.dsv3_fused_a_gemm import dsv3_fused_a_gemm
from sglang.kernels.ops.gemm.hopper_bf16_gemv import hopper_bf16_gemv, use_hopper_bf16_gemv
from sglang.kernels.ops.gemm.tiny_gemm import tiny_gemm_bf16
from sglang.kernels.ops.kvcache.set_mla_kv_buffer import set_mla_kv_buffer
from sglang.kernels.ops.layernorm.norm import fused_add_rmsnorm, rmsnorm
from sglang.kernels.ops.moe.moe_finalize_fuse_shared import moe_finalize_fuse_shared
from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate
from torch import Tensor
from torch.nn.functional import linear

from tests.bench.peer import attention, experts, shapes
from tests.bench.peer.data import Batch, Layer

# By name, what makes a kernel. The first is the one that SGLang uses by default.
Rivals = dict[str, Callable[[], Any]]

SMALL_BATCH = 16  # The most rows that SGLang gives its own products.
DECODE_BATCH = 256


def norm(x: Tensor, gain: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    rmsnorm(x, gain, out, shapes.EPSILON)
    return out


def rotate(batch: Batch, queries: Tensor, keys: Tensor) -> None:
    apply_rope_inplace(queries, keys, batch.cos_sin, batch.positions, is_neox=False)


def combine(batch: Batch, terms: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    """One kernel, where SGLang follows Marlin with a sum and then an addition."""
    return moe_finalize_fuse_shared(
        terms, batch.term_rows, weights, shared, shapes.TOP_K, enable_pdl=True, routing_ready=False
    )


# The fields of Kernels that have no rivals.
UNRIVALLED: dict[str, Any] = {
    "norm": norm,
    "add_norm": partial(fused_add_rmsnorm, eps=shapes.EPSILON),
    "rotate": rotate,
    "store": set_mla_kv_buffer,
    "activate": silu_and_mul,
    "route": partial(
        moe_fused_gate,
        topk=shapes.TOP_K,
        routed_scaling_factor=shapes.ROUTED_SCALE,
        apply_routed_scaling_factor_on_output=True,
    ),
    "combine": combine,
}

# Made once, since what they have packed is kept.
EXPERTS: Rivals = {"marlin": cache(experts.Marlin), "humming": cache(experts.Humming)}


def prefer(name: str, rivals: Rivals) -> Rivals:
    return {name: rivals[name]} | rivals if name in rivals else rivals


def products(rows: int, weight: Tensor) -> Rivals:
    found: Rivals = {"cublas": lambda: linear}
    if rows <= SMALL_BATCH:
        found["fused-a"] = lambda: lambda x, w: dsv3_fused_a_gemm(x, w.T)
    if rows <= DECODE_BATCH:
        found["tiny"] = lambda: tiny_gemm_bf16
    if use_hopper_bf16_gemv(rows, *weight.shape):
        found["gemv"] = lambda: hopper_bf16_gemv
    return found


def routers(rows: int) -> Rivals:
    found: Rivals = {"cublas": lambda: lambda x, w: torch.mm(x, w.T, out_dtype=torch.float32)}
    if rows <= DECODE_BATCH:
        found["tiny"] = lambda: partial(tiny_gemm_bf16, out_dtype=torch.float32)
    return prefer("tiny", found) if rows <= SMALL_BATCH else found


def rivals(batch: Batch, layer: Layer) -> dict[str, Rivals]:
    """For each other field of Kernels."""
    return {
        "qkv": prefer("fused-a", products(batch.rows, layer.qkv)),
        "query_up": products(batch.rows, layer.query_up),
        "output": products(batch.rows, layer.output),
        "router": routers(batch.rows),
        "shared_up": products(batch.rows, layer.up),
        "shared_down": products(batch.rows, layer.down),
        "attention": {
            "fa3": partial(attention.flash_attention, batch, most_splits=None),
            "fa3-32": partial(attention.flash_attention, batch, most_splits=32),
            "fa3-128": partial(attention.flash_attention, batch, most_splits=128),
            "flashinfer": partial(attention.flashinfer, batch),
        },
        "experts": EXPERTS,
    }
