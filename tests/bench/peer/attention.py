"""The peers' MLA kernels for Hopper. Each imports its own package, so that it can fail alone."""

import torch
from torch import Tensor

from tests.bench.peer.data import GPU, Batch
from tests.bench.peer.shapes import ATTENTION_SCALE, HEADS, LATENT, PAGE_TOKENS, ROTARY
from tests.bench.peer.step import Attention


def flash_attention(batch: Batch, most_splits: int | None) -> Attention:
    """With `most_splits`, as vLLM runs it: long pages, and one plan for all layers.

    Without, as SGLang does: pages of one token, and a plan made in every call.
    """
    from sgl_kernel.flash_attn import flash_attn_with_kvcache, get_scheduler_metadata

    page, table = (PAGE_TOKENS, batch.pages.int()) if most_splits else (1, batch.cells.int())
    shared = {
        "cache_seqlens": batch.lengths,
        "cu_seqlens_q": batch.starts,
        "max_seqlen_q": 1,
        "num_splits": most_splits or 0,
        "causal": True,
    }
    plan = None
    if most_splits:
        plan = get_scheduler_metadata(
            batch_size=batch.rows,
            max_seqlen_k=batch.context,
            num_heads=HEADS,
            num_heads_k=1,
            headdim=ROTARY,
            headdim_v=LATENT,
            page_size=page,
            **shared,
        )

    def run(absorbed: Tensor, rotated: Tensor, cache: Tensor) -> Tensor:
        latents, keys = cache.view(-1, page, 1, LATENT + ROTARY).split([LATENT, ROTARY], dim=3)
        return flash_attn_with_kvcache(
            rotated,
            keys,
            latents,
            qv=absorbed,
            page_table=table,
            softmax_scale=ATTENTION_SCALE,
            scheduler_metadata=plan,
            **shared,
        )

    return run


def flashinfer(batch: Batch) -> Attention:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    workspace = torch.empty(1 << 27, dtype=torch.uint8, device=GPU)
    wrapper = BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
    wrapper.plan(
        qo_indptr=batch.starts,
        kv_indptr=batch.starts * batch.context,
        kv_indices=batch.cells.flatten().int(),
        kv_len_arr=batch.lengths,
        num_heads=HEADS,
        head_dim_ckv=LATENT,
        head_dim_kpe=ROTARY,
        page_size=1,
        causal=False,
        sm_scale=ATTENTION_SCALE,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
    )

    def run(absorbed: Tensor, rotated: Tensor, cache: Tensor) -> Tensor:
        latents, keys = cache[:, None].split([LATENT, ROTARY], dim=2)
        return wrapper.run(absorbed, rotated, latents, keys, out=absorbed.new_empty(absorbed.shape))

    return run
