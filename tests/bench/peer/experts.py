"""The peers' W4A16 kernels for routed experts, between SGLang's sorting and activation."""

import json
from functools import cache
from typing import Any

import torch
from sglang.kernels.ops.activation.activation import silu_and_mul
from sglang.kernels.ops.moe.moe_align import moe_align_block_size
from sglang.kernels.ops.moe.moe_align_single_token import moe_align_single_token
from sglang.kernels.ops.moe.moe_wna16_marlin import moe_wna16_marlin_gemm
from sglang.kernels.ops.quantization.gptq_marlin_repack import gptq_marlin_repack
from torch import Tensor

from tests.bench.peer.data import GPU, Int4
from tests.bench.peer.shapes import EXPERTS, INT4_GROUP, TOP_K


def sort_routes(ids: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The routes in blocks of one expert; each block's expert; the padded and unused counts."""
    if len(ids) == 1:
        routes, experts, counts = moe_align_single_token(
            ids, block, return_inactive_prefix_count=True
        )
        return routes, experts, counts
    buckets = EXPERTS + 1  # One is for routes to no expert.
    slots = min(ids.numel() * block, ids.numel() + buckets * (block - 1))
    blocks = -(-slots // block)
    routes, experts, counts, sums = (
        ids.new_empty(n) for n in (blocks * block, blocks, 2, buckets + 1)
    )
    moe_align_block_size(
        ids, buckets, block, routes, experts, counts, sums, True, write_inactive_prefix_count=True
    )
    return routes, experts, counts


class Marlin:
    def __init__(self) -> None:
        from sgl_kernel.scalar_type import scalar_types

        self.code_type = scalar_types.uint4b8
        multiprocessors = torch.cuda.get_device_properties().multi_processor_count
        self.locks = torch.zeros(4 * multiprocessors, dtype=torch.int32, device=GPU)

    def pack(self, matrices: Int4) -> Int4:
        no_order = matrices.codes.new_empty(0)
        codes = [
            gptq_marlin_repack(expert, no_order, matrices.cols, matrices.rows, num_bits=4)
            for expert in matrices.codes.mT.contiguous()
        ]
        # Scales go group by group, with each 64 transposed as 8 x 8.
        scales = matrices.scales.mT.reshape(-1, 8, 8).mT.contiguous()
        return Int4(torch.stack(codes).view_as(matrices.codes), scales.view_as(matrices.scales))

    def __call__(self, x: Tensor, up: Int4, down: Int4, weights: Tensor, ids: Tensor) -> Tensor:
        # SGLang's choice: the smallest block that an average expert leaves a tenth empty.
        block = next((b for b in (8, 16, 32, 48) if ids.numel() < 0.9 * b * EXPERTS), 64)
        routes, experts, counts = sort_routes(ids, block)

        def multiply(x: Tensor, w: Int4, top_k: int) -> Tensor:
            return moe_wna16_marlin_gemm(
                a=x,
                c_or_none=x.new_empty(ids.numel(), w.rows),
                b_q_weight=w.codes.view(EXPERTS, w.cols // 16, -1),
                b_bias_or_none=None,
                b_scales=w.scales.view(EXPERTS, -1, w.rows),
                global_scale_or_none=None,
                b_zeros_or_none=None,
                g_idx_or_none=None,
                perm_or_none=None,
                workspace=self.locks,
                sorted_token_ids=routes,
                expert_ids=experts,
                num_tokens_post_padded=counts,
                topk_weights=weights,
                moe_block_size=block,
                top_k=top_k,
                mul_topk_weights=False,
                is_ep=False,
                b_q_type=self.code_type,
                size_m=len(x),
                size_n=w.rows,
                size_k=w.cols,
                use_atomic_add=True,
                use_fp32_reduce=True,
                expert_ids_are_sorted=True,
                has_inactive_prefix_count=True,
            )

        return multiply(silu_and_mul(multiply(x, up, TOP_K)), down, top_k=1)


class Humming:
    """In indexed mode, with its default tuning."""

    def __init__(self) -> None:
        self.layers: dict[tuple[int, int], Any] = {}

    def pack(self, matrices: Int4) -> Int4:
        from humming.layer import HummingLayer

        with GPU:
            layer = HummingLayer(
                shape_n=matrices.rows,
                shape_k=matrices.cols,
                num_experts=EXPERTS,
                weight_config={"dtype": "uint4", "group_size": INT4_GROUP},
                torch_dtype=torch.bfloat16,
            )
        layer.load_from_tensors({"weight": matrices.codes, "weight_scale": matrices.scales})
        layer.transform()
        self.layers[matrices.rows, matrices.cols] = layer
        return Int4(
            layer.weight.view_as(matrices.codes), layer.weight_scale.view_as(matrices.scales)
        )

    def __call__(self, x: Tensor, up: Int4, down: Int4, weights: Tensor, ids: Tensor) -> Tensor:
        """Requires that matrices of both shapes have been packed."""
        from humming.forward import humming_forward

        sort = cache(lambda block: sort_routes(ids, block))

        def multiply(x: Tensor, w: Int4, top_k: int) -> Tensor:
            layer = self.layers[w.rows, w.cols]
            block, tuning = humming_tuning(layer, ids.numel())
            routes, experts, counts = sort(block)
            return humming_forward(
                layer.humming_config,
                inputs=x,
                weight=w.codes.view_as(layer.weight),
                weight_scale=w.scales.view_as(layer.weight_scale),
                outputs=x.new_empty(ids.numel(), w.rows),
                sorted_ids=routes,
                expert_ids=experts,
                num_tokens_padded=counts[:1],
                locks=layer.locks,
                top_k=top_k,
                valid_shape_m=ids.numel(),
                compute_config='{"gemm_type": "indexed"}',
                tuning_config=tuning,
            )

        return multiply(silu_and_mul(multiply(x, up, TOP_K)), down, top_k=1)


@cache
def humming_tuning(layer: Any, routes: int) -> tuple[int, str]:
    """The rows of a block, and all the settings as JSON."""
    from humming.tune import get_heuristics_config

    ranges = get_heuristics_config(layer.humming_config, gemm_type="indexed")
    (tuning,) = (tuning for least, most, tuning in ranges if least < routes <= most)
    return tuning["block_shape"][0], json.dumps(tuning)
