"""SIGTERM and SIGINT end every call, and then the server with status 0."""

import contextlib
import signal

import grpc
import pytest
from api import join, request
from web import Metrics, eventually


def open_endless_calls(client):
    """One stream that is decoding, and behind it far more work than a test could wait for."""
    asked = request("import os\n", ignore_eos=True)
    stream = client.stream(asked)
    next(stream)
    calls = [stream] + [client.start(asked) for _ in range(100)]
    client.info()  # Follows the others down the connection, so they have arrived.
    return calls


def assert_cut_off(calls):
    with contextlib.suppress(grpc.RpcError):
        join(calls[0])
    codes = {call.code() for call in calls}
    assert codes - {grpc.StatusCode.OK} == {grpc.StatusCode.UNAVAILABLE}


def test_4_8_an_open_call_finishes(serve, prompts, baselines, backend):
    with serve(max_num_seqs=1) as server:
        stream = server.client.stream(request(prompts[0], max_tokens=96, ignore_eos=True))
        first = next(stream)
        server.process.terminate()
        backend.assert_equal(join([first, *stream]), baselines[0], 96)
        assert server.wait_for_exit() == 0


def test_4_8_a_stream_a_prefill_and_a_queued_call_all_finish(serve):
    with serve(max_num_seqs=2, max_num_batched_tokens=2, shutdown_timeout=3600) as server:
        stream = server.client.stream(request("x", max_tokens=300, ignore_eos=True))
        first = next(stream)
        calls = [server.client.start(request([1] * 400, max_tokens=1)) for _ in range(2)]
        states = ("vllm:num_requests_running", "vllm:num_requests_waiting")
        eventually(lambda: [*map(Metrics(server.http_address), states)] == [2, 1])
        server.process.terminate()
        assert len(join([first, *stream]).token_ids) == 300
        assert [len(call.result().token_ids) for call in calls] == [1, 1]
        assert server.wait_for_exit() == 0


def test_4_8_new_calls_are_refused_and_a_second_signal_ends_the_wait(serve):
    with serve(max_num_seqs=1, max_model_len=4096, shutdown_timeout=3600) as server:
        calls = open_endless_calls(server.client)
        server.process.terminate()
        server.wait_for_log("draining")
        with pytest.raises(grpc.RpcError) as refusal:
            server.client.generate(request("x"))
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
        assert refusal.value.details() == "the server is shutting down"

        server.process.send_signal(signal.SIGINT)
        assert server.wait_for_exit() == 0
        assert_cut_off(calls)


def test_4_8_the_timeout_cuts_calls_off(serve):
    with serve(max_num_seqs=1, max_model_len=4096, shutdown_timeout=0) as server:
        calls = open_endless_calls(server.client)
        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert_cut_off(calls)


def test_5_8_a_signal_during_start_up(serve):
    with serve() as server:
        server.wait_for_log("listening on")
        server.process.terminate()
        assert server.wait_for_exit() == 0
