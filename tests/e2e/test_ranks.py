"""Several ranks on one machine answer as one does, and fail as one."""

import contextlib
import json
import os
import re
import signal
import time

import grpc
import pytest
from api import join, request
from paths import DRAFT, TARGET
from processes import all_end, is_running, listening_addresses
from server_process import SMALL
from web import ask


@pytest.fixture
def cpu_only(backend):
    if backend.name != "cpu":
        pytest.skip("for the CPU back end")


def followers(server, ranks):
    """Their process ids, from rank 1."""
    return [
        int(server.wait_for_log(rf"started rank {rank} as process (\d+)")[1])
        for rank in range(1, ranks)
    ]


def open_long_stream(server):
    stream = server.client.stream(request("import os\n", ignore_eos=True))
    next(stream)
    return stream


def assert_golden(server, golden, ranks, tolerance):
    cases = json.loads((golden / "expected.json").read_text())["cases"]
    assert len(cases) == 4
    assert server.client.info().ranks == ranks
    answers = server.client.generate_together(
        request(case["prompt_ids"], max_tokens=24, ignore_eos=True, logprobs=0) for case in cases
    )
    for answer, case in zip(answers, cases, strict=True):
        assert list(answer.token_ids) == case["greedy_ids"]
        logprobs = [entry.logprob for entry in answer.logprobs]
        assert logprobs == pytest.approx(case["logprobs"], abs=tolerance)


def assert_stops_cleanly(server, pids):
    server.process.terminate()
    assert server.wait_for_exit() == 0
    assert not any(map(is_running, pids))


def assert_fails_naming(server, rank, pids):
    assert server.wait_for_exit() == 1
    assert f"rank {rank}" in server.log.partition("the engine failed: ")[2].splitlines()[0]
    assert all_end(pids)


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_golden_tokens_on_thread_ranks(ranks, serve, backend, conformance_data, cpu_only):
    golden = conformance_data / "golden/k26-int4"
    with serve(model=golden, skip_tokenizer_init=True, tensor_parallel_size=ranks) as server:
        assert_golden(server, golden, ranks, backend.logprob_tolerance)
        assert_stops_cleanly(server, [])


@pytest.mark.parametrize("all_reduce", ["default", "nccl"])
@pytest.mark.parametrize("ranks", [2, 8])
def test_golden_tokens_on_processes_that_listen_on_loopback_only(
    ranks, all_reduce, serve_processes, backend, conformance_data
):
    if all_reduce == "nccl" and backend.name == "cpu":
        pytest.skip("for the CUDA back end")
    golden = conformance_data / "golden/k26-int4"
    flags = {"disable_custom_all_reduce": True} if all_reduce == "nccl" else {}
    with serve_processes(ranks, model=golden, skip_tokenizer_init=True, **flags) as server:
        assert_golden(server, golden, ranks, backend.logprob_tolerance)
        server.wait_for_log(rf"\[rank {ranks - 1}\] .* memory plan for rank {ranks - 1} ")
        if backend.name == "cuda":  # Falling back to NCCL would give the same tokens.
            chosen = set(re.findall(r"[\d-]  (one-shot|two-shot|NCCL)$", server.log, re.M))
            assert chosen == ({"NCCL"} if all_reduce == "nccl" else {"one-shot", "two-shot"})

        pids = followers(server, ranks)
        addresses = [a for pid in [server.process.pid, *pids] for a in listening_addresses(pid)]
        assert len(addresses) >= 2  # For clients, and for followers.
        assert all(address.is_loopback for address in addresses), addresses
        assert_stops_cleanly(server, pids)


def test_four_ranks_accept_as_many_drafts_as_one(serve, prompts, report, cpu_only):
    def tokens_per_pass(server):
        answers = server.client.generate_together(
            request(prompt, max_tokens=32, ignore_eos=True) for prompt in prompts[:16]
        )
        return 16 * 32 / sum(answer.usage.target_forwards for answer in answers)

    flags = {"draft_model": DRAFT, "speculation": "tree:7"}
    with serve(**flags) as one, serve(**flags, tensor_parallel_size=4) as four:
        alone, split = tokens_per_pass(one), tokens_per_pass(four)
    report(f"tokens per pass: {alone:.3f} at 1 rank, {split:.3f} at 4")
    assert alone > 1.5
    assert split == pytest.approx(alone, rel=0.02)


@pytest.mark.parametrize("tokens", [400, 700])
def test_processes_speculate_on_a_prompt_of_many_frames(
    tokens, serve_processes, serve, prompts, backend
):
    """400 rows of sums do not fit in one frame between processes. A GPU takes 700 in two halves."""
    with (
        serve(max_model_len=1024) as one,
        serve_processes(
            2,
            draft_model=DRAFT,
            speculation="tree:7",
            max_model_len=1024,
            max_num_batched_tokens=1024,
        ) as two,
    ):
        prompt = one.client.tokenize("".join(prompts * 2))[:tokens]
        assert len(prompt) == tokens
        asked = request(prompt, max_tokens=16, ignore_eos=True, logprobs=5)
        answer = two.client.generate(asked)
        backend.assert_equal(answer, one.client.generate(asked), 16)
        assert answer.usage.target_forwards < 16


def test_sixteen_ranks_agree_on_random_weights(serve, tmp_path, cpu_only):
    """Neither example has heads enough. The step checksum is the judge."""
    wider = {"num_attention_heads": 16, "intermediate_size": 1024}
    target, draft = (json.loads((d / "config.json").read_text()) for d in (TARGET, DRAFT))
    target["text_config"].update(wider, num_key_value_heads=16, moe_intermediate_size=512)
    for name, config in {"model": target, "draft_model": draft | wider}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    with serve(
        model=tmp_path / "model",
        draft_model=tmp_path / "draft_model",
        speculation="chain",
        load_format="dummy",
        skip_tokenizer_init=True,
        tensor_parallel_size=16,
        **SMALL,
    ) as server:
        answer = server.client.generate(request([1, 2, 3], max_tokens=4, ignore_eos=True))
        assert len(answer.token_ids) == 4
        assert_stops_cleanly(server, [])


def test_a_size_that_cannot_work_is_refused(serve):
    with serve(device="cpu", tensor_parallel_size=16) as server:
        assert server.wait_for_exit() == 2
        assert server.log.endswith("sizes that work: 1, 2, 4, 8\n")


@pytest.mark.parametrize("busy", [True, False], ids=["decoding", "idle"])
def test_5_1_a_follower_dies(busy, serve_processes):
    with serve_processes(4, max_model_len=4096) as server:
        pids = followers(server, 4)
        stream = open_long_stream(server) if busy else None
        assert server.address
        os.kill(pids[1], signal.SIGKILL)
        if stream:
            with pytest.raises(grpc.RpcError) as error:
                join(stream)
            assert error.value.code() == grpc.StatusCode.UNAVAILABLE
            assert "rank 2" in error.value.details()
        assert_fails_naming(server, 2, pids)


@pytest.mark.parametrize("busy", [True, False], ids=["decoding", "idle"])
def test_5_2_a_follower_is_stuck(busy, serve_processes):
    with serve_processes(4, max_model_len=4096, step_timeout=3) as server:
        pids = followers(server, 4)
        stream = open_long_stream(server) if busy else None
        assert server.address
        os.kill(pids[1], signal.SIGSTOP)
        if stream:
            with pytest.raises(grpc.RpcError, match="rank 2"):
                join(stream)
        assert_fails_naming(server, 2, pids)


def test_5_1_health_fails_before_the_leader_exits(serve_processes):
    with serve_processes(2) as server:
        # The bytes of grpc.health.v1.HealthCheckResponse.
        serving, not_serving = b"\x08\x01", b"\x08\x02"
        watch = server.client.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=60)
        assert next(watch) == serving
        os.kill(followers(server, 2)[0], signal.SIGKILL)
        assert next(watch) == not_serving
        assert server.wait_for_exit() == 1


def test_5_2_idleness_is_not_a_stuck_step(serve_processes):
    with serve_processes(2, step_timeout=2) as server:
        assert server.address
        time.sleep(4.5)  # Past the timeout, and past a ping's.
        assert len(server.client.generate(request("x", max_tokens=1)).token_ids) == 1


def test_5_2_a_long_prefill_is_not_a_stuck_step(serve):
    with serve(
        max_model_len=4096, max_num_seqs=1, max_num_batched_tokens=8, step_timeout=2
    ) as server:
        calls = [server.client.start(request([n] * 4000, max_tokens=1)) for n in range(200)]
        time.sleep(4.5)  # Past twice the timeout.
        assert not calls[-1].done()
        assert ask(server.http_address, "/health").status == 200


def test_4_8_followers_outlast_a_signal_to_every_process(serve_processes):
    with serve_processes(2) as server:
        pids = followers(server, 2)
        stream = server.client.stream(request("import os\n", max_tokens=48, ignore_eos=True))
        first = next(stream)
        for pid in [*pids, server.process.pid]:
            os.kill(pid, signal.SIGTERM)
        assert len(join([first, *stream]).token_ids) == 48
        assert server.wait_for_exit() == 0
        assert all_end(pids)


def test_a_killed_leader_leaves_no_follower_even_a_stuck_one(serve_processes):
    with serve_processes(4) as server:
        pids = followers(server, 4)
        assert server.address
        os.kill(pids[0], signal.SIGSTOP)
        server.process.kill()
        assert all_end(pids)


@pytest.mark.parametrize("stage", ["started rank", "loading the model on rank 0", "warmed up"])
def test_5_8_a_signal_during_start_up_leaves_no_follower_and_no_port(stage, serve_processes):
    """After the last stage, trying out the drafter takes many steps, and so needs the follower."""
    with serve_processes(2, draft_model=DRAFT) as server:
        pids = followers(server, 2)
        ports = server.wait_for_log(r"listening on \S+:(\d+) .*:(\d+);").groups()
        server.wait_for_log(stage)
        os.kill(pids[0], signal.SIGSTOP)
        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert "ready on" not in server.log
        with contextlib.suppress(ProcessLookupError):  # It may not have seen its parent yet.
            os.kill(pids[0], signal.SIGCONT)
        assert all_end(pids)
    if stage == "warmed up":
        with serve_processes(2, grpc_port=ports[0], http_port=ports[1]) as again:
            assert again.client.generate(request("x", max_tokens=1)).token_ids
