"""Every published layout of checkpoint, against Transformers on the same dequantised weights."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from api import request
from layouts import LAYOUTS, make_prompt, make_tensors, write_checkpoint

RECORDED = json.loads(Path(__file__).with_name("layouts.json").read_text())
SMALL = {"skip_tokenizer_init": True, "max_num_seqs": 2, "kv_cache_tokens": 1024}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_the_tokens_of_transformers(name, serve, backend, tmp_path, report):
    layout, recorded = LAYOUTS[name], RECORDED[name]
    digest = write_checkpoint(layout, make_tensors(layout), tmp_path)
    assert digest == recorded["digest"], "run record_layouts.py again"
    worst = 0
    with ExitStack() as stack:
        # Processes that share a GPU take turns, slowly. The slices are the same on any device.
        servers = [
            stack.enter_context(serve(model=tmp_path, tensor_parallel_size=ranks, **SMALL))
            for ranks in ((1, 2, 4) if backend.name == "cpu" else (1,))
        ]
        for server in servers:
            for case in recorded["cases"]:
                prompt = make_prompt(case["length"], case["seed"])
                answer = server.client.generate(
                    request(prompt, max_tokens=len(case["tokens"]), logprobs=0)
                )
                assert list(answer.token_ids) == case["tokens"]
                errors = np.subtract([each.logprob for each in answer.logprobs], case["logprobs"])
                worst = max(worst, np.abs(errors).max())
            skips = [line for line in server.log.splitlines() if "skipping" in line]
            assert [line.split("skipping ")[1] for line in skips] == (
                [layout.skipped] if layout.skipped else []
            )
    report(f"{name}: worst log-probability error {worst:.2g}")
    assert worst <= backend.logprob_tolerance


O_PROJ = "model.layers.1.self_attn.o_proj"
EXPERT = "model.layers.1.mlp.experts.5.up_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{O_PROJ}.weight_scale_inv": None}, f"lacks tensor {O_PROJ}.weight_scale_inv"),
        (
            {f"{O_PROJ}.weight_scale_inv": ("F32", np.ones((256, 1), np.float32))},
            "is F32 [256, 1], but the config calls for F32 [2, 4]",
        ),
        ({f"{O_PROJ}.bias": ("F32", np.ones(256, np.float32))}, f"has a tensor {O_PROJ}.bias"),
        (
            {f"{O_PROJ}.weight": ("BF16", np.ones((256, 512), np.uint16))},
            f"has a tensor {O_PROJ}.weight_scale_inv",
        ),
        (
            {f"{EXPERT}.weight": ("BF16", np.ones((256, 256), np.uint16))},
            f"{EXPERT}.weight is BF16",
        ),
    ],
)
def test_tensors_that_would_load_wrongly_are_refused_by_name(changes, message, serve, tmp_path):
    layout = LAYOUTS["k2-instruct"]
    tensors = {name: kept for name, kept in (make_tensors(layout) | changes).items() if kept}
    write_checkpoint(layout, tensors, tmp_path)
    with serve(model=tmp_path, device="cpu", **SMALL) as server:
        assert server.wait_for_exit() == 2
        assert message in server.log
