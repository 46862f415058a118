"""Two daemons as two machines, over loopback. Their ranks run on the CPU."""

import hmac
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest
from api import request
from baseline import BACKENDS
from google.protobuf import descriptor_pb2, message_factory
from paths import DESCRIPTOR_SET, DRAFT, TARGET
from processes import all_end, listening_addresses

SECRET = b"5f1d7c0e9a2b4c68d3e1"


@pytest.fixture(scope="module")
def frame():
    """The class of the messages between ranks."""
    descriptors = DESCRIPTOR_SET.with_name("kdtree-ranks.binpb").read_bytes()
    files = descriptor_pb2.FileDescriptorSet.FromString(descriptors).file
    return message_factory.GetMessages(list(files))["kdtree.v1.Frame"]


@pytest.fixture
def machine(serve, tmp_path):
    """Starts machine 0 or, given the port of that one, machine 1."""
    with ExitStack() as stack:

        def start(port=0, secret=SECRET, **flags):
            path = tmp_path / secret.hex()[:64]
            if not path.exists():
                path.write_bytes(secret)
            place = {"nnodes": 2, "node_rank": int(port != 0), "master_port": port}
            return stack.enter_context(
                serve(device="cpu", rank_secret_file=path, **{**place, **flags})
            )

        yield start


def port_of(leader):
    return int(leader.wait_for_log(r"leading \d+ ranks from 127.0.0.1:(\d+)")[1])


def failure(server, status=1):
    assert server.wait_for_exit() == status
    return server.log


def test_two_machines_of_two_ranks_serve_and_stop_together(machine, serve, prompts):
    flags = {"tensor_parallel_size": 4, "draft_model": DRAFT}
    leader = machine(**flags)
    other = machine(port_of(leader), secret=b"\xef\xbb\xbf" + SECRET + b"\r\n", **flags)
    asked = request(prompts[0], max_tokens=24, ignore_eos=True, logprobs=5)
    with serve(device="cpu") as alone:
        BACKENDS["cpu"].assert_equal(
            leader.client.generate(asked), alone.client.generate(asked), 24
        )

    child = int(other.wait_for_log(r"started rank 3 as process (\d+)")[1])
    assert listening_addresses(other.process.pid) == []
    for name in ("cmdline", "environ"):
        assert SECRET not in Path(f"/proc/{child}/{name}").read_bytes()

    late = machine(port_of(leader), **flags)
    assert "is taken" in failure(late)
    assert leader.client.generate(asked).token_ids

    leader.process.terminate()
    assert (leader.wait_for_exit(), other.wait_for_exit()) == (0, 0)
    assert all_end([child])


@pytest.mark.parametrize("victim", [0, 1])
def test_5_1_either_machine_ends_when_the_other_dies(victim, machine):
    leader = machine()
    machines = [leader, machine(port_of(leader))]
    assert leader.address
    machines[victim].process.kill()
    assert f"lost the connection to rank {victim}" in failure(machines[1 - victim])


def test_a_signal_stops_a_following_machine_and_the_leader_says_so(machine):
    leader = machine()
    other = machine(port_of(leader))
    assert leader.address
    other.process.send_signal(signal.SIGTERM)
    assert other.wait_for_exit() == 0
    assert "rank 1: it was stopped by a signal" in failure(leader)


def test_a_wrong_secret_is_turned_away_and_the_leader_keeps_waiting(machine):
    leader = machine()
    assert "the secret is not the leader's" in failure(machine(port_of(leader), SECRET[::-1]))
    machine(port_of(leader))
    assert leader.address


def test_a_short_secret_is_refused(machine):
    assert "the secret has 5 bytes" in failure(machine(secret=b"short\n"), status=2)


def test_a_machine_that_never_comes_is_named(machine):
    assert failure(machine(startup_timeout=1)).endswith("waiting for rank 1\n")


def flip_weights(folder):
    shard = max(folder.glob("*.safetensors"))
    content = shard.read_bytes()
    half = len(content) // 2
    shard.write_bytes(content[:half] + content[half:][::-1])
    return f"--model file {shard.name}"


def edit_config(folder):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_theta"] = 10000.0
    (folder / "config.json").write_text(json.dumps(config))
    return "--model file config.json"


@pytest.mark.parametrize("edit", [flip_weights, edit_config])
def test_another_model_is_refused_by_name(edit, machine, tmp_path):
    model = shutil.copytree(TARGET, tmp_path / "model")
    name = edit(model)
    leader = machine()
    for server in (machine(port_of(leader), model=model), leader):
        assert name in failure(server).splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"max_num_seqs": 8}, "--max-num-seqs is 8 on rank 1, but 32 on rank 0"),
        ({"draft_model": DRAFT}, "--draft-model file config.json"),
        ({"tensor_parallel_size": 4}, "has --tensor-parallel-size 4, but rank 0 has 2"),
    ],
    ids=["max_num_seqs", "drafter", "size"],
)
def test_other_flags_are_refused_by_name(flags, cause, machine):
    leader = machine()
    other = machine(port_of(leader), **flags)
    assert cause in failure(leader)
    assert other.wait_for_exit() == 1


def test_another_version_is_refused_by_name(machine, frame):
    leader = machine()
    address = f"127.0.0.1:{port_of(leader)}"
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        outbox = SimpleQueue()
        call = channel.stream_stream(
            "/kdtree.v1.Ranks/Follow", frame.SerializeToString, frame.FromString
        )(iter(outbox.get, None))
        proof = hmac.digest(SECRET, b"follower" + next(call).challenge, "sha256")
        outbox.put(frame(greeting={"proof": proof, "version": "0.0.9", "rank": 1, "ranks": 2}))
        outbox.put(None)
        with pytest.raises(grpc.RpcError, match="rank 1 runs version"):
            next(call)
    assert "rank 1 runs version 0.0.9, but rank 0 runs" in failure(leader)


def test_a_follower_obeys_no_leader_without_the_secret(machine, frame):
    def follow(frames, _):
        yield frame(challenge=b"challenge")
        yield frame(welcome=next(frames).greeting.proof)

    method = grpc.stream_stream_rpc_method_handler(
        follow, frame.FromString, frame.SerializeToString
    )
    handler = grpc.method_handlers_generic_handler("kdtree.v1.Ranks", {"Follow": method})
    mock = grpc.server(ThreadPoolExecutor(1), [handler])
    port = mock.add_insecure_port("127.0.0.1:0")
    mock.start()
    assert "it lacks the secret" in failure(machine(port))
    mock.stop(None)
