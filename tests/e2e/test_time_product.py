"""The whole-product benchmark, with tiny-kimi's shapes in place of Kimi's."""

import json

import pytest
from paths import DRAFT, TARGET
from time_product import FINDING, TOOL, Workload, measure, serve
from web import ask


@pytest.fixture(scope="module")
def projected():
    flags = {"device": "cpu", "speculation": "tree:7", "max_num_seqs": 4, "kv_cache_tokens": 8192}
    with serve("none", model=TARGET, draft_model=DRAFT, **flags) as server:
        yield server


def test_the_scripted_call_fits_its_tool(projected):
    chat = {
        "messages": [{"role": "user", "content": "Review"}],
        "tools": [{"type": "function", "function": TOOL}],
    }
    answer = ask(projected.http_address, "/v1/chat/completions", chat).json()
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["findings"][-1] == FINDING


def test_both_protocols_send_the_tools(projected, tmp_path):
    workload = Workload("tools", "--prompts tools.jsonl --temperature 1 --max-tokens 1024", 2, 2)
    (grpc,), (http,) = (measure(projected, workload, api, tmp_path) for api in ("gRPC", "HTTP"))
    assert grpc["prompt"] == http["prompt"]
    assert grpc["answer"] == http["answer"] < 1024
    assert min(grpc["per_pass"], http["per_pass"]) > 3


def test_later_turns_are_cached_and_get_their_own_line(projected, tmp_path):
    workload = Workload("agent", "--chat --prompt-tokens 100 --max-tokens 24 --turns 3")
    cold, cached = measure(projected, workload, "gRPC", tmp_path)
    assert cold["cached"] == 0 < cached["cached"]
    assert 0 < cached["bare_ttft_ms"] < cached["ttft_ms"]
