"""/metrics agrees with what clients see, and Prometheus can use it."""

import json
import re
import shutil
import subprocess
from urllib.parse import urlencode

import pytest
from api import request
from paths import ROOT
from web import Metrics, ask, eventually, when_clean

MONITORING = ROOT / "deploy/monitoring"

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="prometheus and promtool are not on the PATH",
)


def change_over(server, work):
    """Returns the result of `work`, and how much it added to any metric."""
    before = when_clean(server.http_address)
    result = work()
    after = when_clean(server.http_address)
    return result, lambda name, **labels: after(name, **labels) - before(name, **labels)


def test_tokens_passes_and_drafts_are_those_of_the_answer(servers, prompts):
    server = servers["tree"]
    asked = request(prompts[0], max_tokens=32, ignore_eos=True)
    answer, added = change_over(server, lambda: server.client.generate(asked))
    passes = answer.usage.target_forwards
    assert added("kdtree_requests_total", protocol="grpc", status="OK", model_name="tiny") == 1
    assert added("vllm:request_success_total", finished_reason="length") == 1
    assert added("vllm:prompt_tokens_total") == answer.usage.prompt_tokens
    assert added("vllm:generation_tokens_total") == 32
    assert added("vllm:inter_token_latency_seconds_count") == passes - 1
    times = ["request_queue_time", "time_to_first_token", "e2e_request_latency"]
    assert [added(f"vllm:{name}_seconds_count") for name in times] == [1, 1, 1]
    queued, first, last = (added(f"vllm:{name}_seconds_sum") for name in times)
    assert 0 < queued < first < last
    assert added("vllm:inter_token_latency_seconds_sum") == pytest.approx(last - first, abs=1e-4)

    # The first pass has no draft. The host may launch one step past the end, and the steps also
    # count tokens that were accepted after it.
    drafts = added("vllm:spec_decode_num_drafts_total")
    assert drafts in (passes - 1, passes)
    assert added("kdtree_prefill_step_seconds_count") == 1
    assert added("kdtree_decode_step_seconds_count") == drafts
    assert added("vllm:spec_decode_num_draft_tokens_total") == 16 * drafts
    assert added("kdtree_step_tree_rows_sum") == 1 + 17 * drafts
    by_depth = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    assert added(by_depth) == added("vllm:spec_decode_num_accepted_tokens_total") >= 32 - passes > 0
    for depth in range(7):
        seen = sum(tokens > depth + 1 for tokens in answer.pass_tokens)
        assert seen <= added(by_depth, position=depth) <= seen + 2


def test_cache_hits_and_preemptions(servers, prompts):
    server = servers["cramped"]
    prompt = server.client.tokenize("".join(prompts))[:70]
    repeated = request(prompt, max_tokens=1, cache_salt="metrics")
    _, added = change_over(server, lambda: [server.client.generate(repeated) for _ in range(2)])
    assert added("vllm:prefix_cache_queries_total") == 140
    assert added("vllm:prefix_cache_hits_total") == 64

    # Each starts with one page of the eight, and grows to three.
    growing = [request([token] * 30, max_tokens=40, ignore_eos=True) for token in range(4)]
    _, added = change_over(server, lambda: server.client.generate_together(growing))
    assert added("vllm:num_preemptions_total") > 0
    assert added("vllm:prompt_tokens_total") == 4 * 30


def test_the_gauges_that_gateways_route_by(serve):
    name = 'a "model"'
    with serve(max_num_seqs=1, max_model_len=4096, served_model_name=name) as server:
        endless = request([1] * 70, ignore_eos=True)
        streams = [server.client.stream(endless)]
        next(streams[0])
        streams += [server.client.stream(endless) for _ in range(2)]
        eventually(lambda: Metrics(server.http_address)("vllm:num_requests_waiting") == 2)
        metrics = Metrics(server.http_address)
        assert metrics("vllm:num_requests_running", model_name=r"a \"model\"") == 1
        assert metrics("vllm:cache_config_info", block_size=32, num_gpu_blocks=512) == 1
        assert 3 / 512 <= metrics("vllm:kv_cache_usage_perc") <= 128 / 512
        for stream in streams:
            stream.cancel()
        assert when_clean(server.http_address)("kdtree_requests_total", status="CANCELLED") == 3


def test_the_manual_lists_every_metric(servers):
    served = re.findall(r"^# TYPE (\S+)", Metrics(servers["off"].http_address).text, re.M)
    manual = (ROOT / "docs/operating.md").read_text()
    assert set(re.findall(r"`((?:vllm:|kdtree_|process_)\w+)`", manual)) == set(served)


@needs_prometheus
def test_each_alert_fires_only_for_a_sick_replica():
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/e2e/alerts_test.yml"], check=True)


@pytest.fixture
def prometheus(servers, tmp_path):
    """The address of one that scrapes the `tree` server with the example's configuration."""
    config = (MONITORING / "prometheus.yml").read_text().replace("15s", "250ms")
    (tmp_path / "prometheus.yml").write_text(
        config.replace("127.0.0.1:8000", servers["tree"].http_address)
    )
    shutil.copy(MONITORING / "alerts.yml", tmp_path)
    log = tmp_path / "log"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command.append("--web.listen-address=127.0.0.1:0")
    with log.open("w") as errors, subprocess.Popen(command, cwd=tmp_path, stderr=errors) as process:
        try:
            eventually(lambda: "ready to receive" in log.read_text() or process.poll() is not None)
            yield re.search(r'"Listening on".* address=(\S+)', log.read_text())[1]
        finally:
            process.kill()


@needs_prometheus
def test_every_panel_and_alert_finds_its_series(prometheus, servers):
    def values(query):
        found = ask(prometheus, "/api/v1/query?" + urlencode({"query": query})).json()
        assert found["status"] == "success", (query, found)
        return [series["value"][1] for series in found["data"]["result"]]

    eventually(lambda: len(values("rate(kdtree_ready[5m])")) == 1)
    servers["tree"].client.generate(request("import os\n", max_tokens=16, ignore_eos=True))
    eventually(lambda: values("increase(vllm:e2e_request_latency_seconds_count[5m]) > 0"))

    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$__rate_interval", "5m")
            found = values(re.sub(r"\$(model|instance)", ".*", query))
            assert found and "NaN" not in found, query

    rules = ask(prometheus, "/api/v1/rules").json()["data"]["groups"][0]["rules"]
    assert len(rules) == 7
    for rule in rules:
        assert (rule["health"], rule["state"]) == ("ok", "inactive")
        selectors = re.findall(r"\b(?:up|(?:vllm:|kdtree_|process_)\w+)(?:{.*?})?", rule["query"])
        assert selectors and all(map(values, selectors)), rule["query"]
