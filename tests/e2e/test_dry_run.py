"""--dry-run, on every published config."""

import re

import pytest
from paths import DRAFT, TARGET
from server_process import Server

GIB = 2**30
INT4 = "BF16 attention, BF16 dense layers, INT4 routed experts, BF16 shared experts"
NVFP4 = INT4.replace("INT4", "NVFP4")
FP8 = re.sub("BF16|INT4", "FP8", INT4)

# Formats, the fewest GPUs of 95 GiB, and the bytes that the published files give the text model.
# NVFP4 has as many bits for a weight as INT4.
PLANS = {
    "Kimi-K2-Instruct": (FP8, 16, 1_029.2e9),
    "Kimi-K2-Instruct-0905": (FP8, 16, 1_029.2e9),
    "Kimi-K2-Thinking": (INT4, 8, 594.2e9),
    "Kimi-K2.5": (INT4, 8, 594.2e9),
    "Kimi-K2.6": (INT4, 8, 594.2e9),
    "Kimi-K2.7-Code": (INT4, 8, 594.2e9),
    "Kimi-K2.5-NVFP4": (
        "BF16 attention, NVFP4 dense layers, NVFP4 routed experts, NVFP4 shared experts",
        8,
        589.8e9,
    ),
    "Kimi-K2.6-NVFP4": (NVFP4, 8, 594.2e9),
    "Kimi-K2.7-Code-NVFP4": (NVFP4, 8, 594.2e9),
    "DeepSeek-V3": (FP8, 8, 673.2e9),
    "DeepSeek-V3.1": (FP8, 8, 673.2e9),
}
REFUSALS = {"Kimi-K3": "linear attention", "DeepSeek-V3.2": "sparse attention"}


def dry_run(model, **flags):
    with Server(model=model, dry_run=True, **flags) as server:
        return server.wait_for_exit(), server.log


def test_every_published_config_has_an_expectation(conformance_data):
    folders = {path.parent.name for path in conformance_data.glob("configs/*/config.json")}
    assert folders == {*PLANS, *REFUSALS}


@pytest.mark.parametrize("name", PLANS)
def test_published_config_is_planned(name, conformance_data):
    formats, gpus, stored = PLANS[name]
    status, output = dry_run(conformance_data / "configs" / name)
    assert status == 0
    assert f"Formats: {formats}\nGPUs: {gpus} of 95 GiB\n" in output
    # All ranks but one repeat the router and attention's first two matrices.
    experts = 256 if name.startswith("DeepSeek") else 384
    repeated = 7168 * (61 * 2112 * (1 if formats == FP8 else 2) + 60 * experts * 2)
    # An FP8 expert repeats its scales, in 16 bytes for every 2,048 codes.
    held = stored * (1 + 16 / 2048 if formats == FP8 else 1)
    weights = float(re.search(r"weights (\S+) GiB", output)[1]) * GIB
    assert weights * gpus == pytest.approx(held + (gpus - 1) * repeated, rel=0.003)


@pytest.mark.parametrize("name", REFUSALS)
def test_another_network_is_refused_by_its_feature(name, conformance_data):
    status, output = dry_run(conformance_data / "configs" / name)
    assert status == 2
    assert REFUSALS[name] in output


def test_too_little_memory_is_refused_with_what_would_do(conformance_data):
    model = conformance_data / "configs/Kimi-K2.6"
    status, output = dry_run(model, tensor_parallel_size=4)
    assert status == 2
    assert "on 4 of 95 GiB, not enough memory" in output
    assert "GPU counts that suffice: 8, 16" in output
    assert "GPU counts that suffice: none" in dry_run(model, gpu_memory=24)[1]


def test_a_dealt_fp8_cache_holds_over_three_million_tokens(conformance_data):
    model = conformance_data / "configs/Kimi-K2.6"
    status, output = dry_run(model, decode_context_parallel_size=8, kv_cache_dtype="fp8")
    assert status == 0
    assert "GPUs: 8 of 95 GiB" in output
    assert int(re.search(r"KV cache .* for (\d+) tokens", output)[1]) > 3_000_000


def test_the_plan_follows_the_flags():
    status, output = dry_run(TARGET, draft_model=DRAFT, tensor_parallel_size=2, max_model_len=100)
    assert status == 0
    assert "GPUs: 2 of" in output
    assert "Context: 100 tokens" in output
    assert "drafter 0.0 MiB" not in output
    assert "drafter 0.0 MiB" in dry_run(TARGET, draft_model=DRAFT, speculation="off")[1]
    assert "power of two" in dry_run(TARGET, tensor_parallel_size=3)[1]


@pytest.mark.parametrize("flags", [{"gpu_memory": "nan"}, {"gpu_memory": 0}, {"device": "cpu"}])
def test_flags_that_make_no_plan_are_refused(flags):
    assert dry_run(TARGET, **flags)[0] == 2
