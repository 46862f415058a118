"""Sends a server a long mix of requests, and checks that they leave nothing behind.

    python tests/e2e/soak.py --requests 100000
    python tests/e2e/soak.py --seconds 300 --example --tensor-parallel-size 4 --share-gpu

Other flags go to the server. It needs only grpcio and the standard library.
"""

import argparse
import json
import random
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import grpc
from paths import BIN, DRAFT, TARGET
from processes import descriptors, memory
from web import ask, connect, eventually, send, when_clean

CLIENTS = 16
MEMORY_SLACK = 6 << 20  # For each process. At the full size, a leak of 90 bytes a request.
PATIENCE_SECONDS = 120

# The pool is small, so that requests wait, lose their pages and come back from the host's tier.
CRAMPED = {
    "max-model-len": 128,
    "max-num-seqs": 8,
    "kv-cache-tokens": 192,
    "max-num-batched-tokens": 24,
    "speculation": "tree:3",
}


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, value: int | bytes) -> bytes:
    """In Protobuf's wire format."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


@dataclass
class Job:
    id: str
    kind: Callable[["Client", "Job"], "Expected"]
    prompt: list[int]
    tokens: int
    rng: random.Random

    def proto(self, tokens: int | None = None) -> bytes:
        """A GenerateRequest with prompt_ids, max_tokens and ignore_eos."""
        ids = field(1, b"".join(map(varint, self.prompt)))
        return field(2, ids) + field(4, tokens or self.tokens) + field(7, 1)

    def json(self, **more: object) -> dict[str, object]:
        return {"prompt": self.prompt, "max_tokens": self.tokens, "ignore_eos": True, **more}


@dataclass(frozen=True)
class Expected:
    """What the server may log of a request. With None among `statuses`, it may never arrive."""

    statuses: frozenset[str | None]
    tokens: int | None = None


STATUSES = ("OK", "CANCELLED", "DEADLINE_EXCEEDED", "INVALID_ARGUMENT")
REFUSED = Expected(frozenset({"INVALID_ARGUMENT"}))
ABANDONED = Expected(frozenset({"OK", "CANCELLED"}))
MAYBE_UNSENT = Expected(frozenset({"OK", "CANCELLED", "DEADLINE_EXCEEDED", None}))


def answered(tokens: int) -> Expected:
    return Expected(frozenset({"OK"}), tokens)


class Client:
    """Each method in MIX is a kind of request."""

    def __init__(self, channel: grpc.Channel, http_address: str) -> None:
        self._generate = channel.unary_unary("/kdtree.v1.Inference/Generate")
        self._stream = channel.unary_stream("/kdtree.v1.Inference/Stream")
        self._address = http_address
        self._http = connect(http_address)
        self._answer_seconds = 0.1

    def close(self) -> None:
        self._http.close()

    def run(self, job: Job) -> Expected:
        start = time.monotonic()
        expected = job.kind(self, job)
        if expected.tokens:
            self._answer_seconds = time.monotonic() - start
        return expected

    def grpc_whole(self, job: Job) -> Expected:
        assert self._call(self._generate, job, job.proto())
        return answered(job.tokens)

    def grpc_stream(self, job: Job) -> Expected:
        assert list(self._call(self._stream, job, job.proto()))
        return answered(job.tokens)

    def grpc_slow_reader(self, job: Job) -> Expected:
        for _ in self._call(self._stream, job, job.proto() + field(8, 20)):
            time.sleep(0.02)
        return answered(job.tokens)

    def grpc_cancel(self, job: Job) -> Expected:
        stream = self._call(self._stream, job, job.proto(tokens=64))
        begun = job.rng.random() < 0.5 and next(stream)
        stream.cancel()
        return ABANDONED if begun else MAYBE_UNSENT

    def grpc_deadline(self, job: Job) -> Expected:
        """Whatever the server's pace, it passes in transit, in the queue, in a step or never."""
        timeout = self._answer_seconds * 2 * job.rng.random() ** 3
        try:
            self._call(self._generate, job, job.proto(), timeout)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED, error
            return MAYBE_UNSENT
        return answered(job.tokens)

    def grpc_invalid(self, job: Job) -> Expected:
        faults = [b"\xff", field(999, 1), field(6, 1 << 30), field(4, 1 << 20), field(1, b"\xc0")]
        try:
            self._call(self._generate, job, job.proto() + job.rng.choice(faults))
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
            return REFUSED
        raise AssertionError("an invalid request was served")

    def http_whole(self, job: Job) -> Expected:
        choices = job.rng.choice([1, 1, 2])
        answer = json.load(self._post(job, job.json(n=choices, repetition_penalty=1.1)))
        assert answer["usage"]["completion_tokens"] == choices * job.tokens
        return answered(choices * job.tokens)

    def http_stream(self, job: Job) -> Expected:
        self._check_events(self._post(job, job.json(stream=True)).read())
        return answered(job.tokens)

    def http_slow_reader(self, job: Job) -> Expected:
        response = self._post(job, job.json(stream=True, logprobs=20))
        events = b""
        while piece := response.read(1024):
            events += piece
            time.sleep(0.01)
        self._check_events(events)
        return answered(job.tokens)

    def http_hang_up(self, job: Job) -> Expected:
        self._post(job, job.json(stream=True, max_tokens=64)).close()
        self._http.close()
        return ABANDONED

    def http_half_a_body(self, job: Job) -> Expected:
        send(self._http, "/v1/completions", b"{", content_length="99999", x_request_id=job.id)
        self._http.sock.shutdown(socket.SHUT_WR)
        assert self._http.sock.recv(1) == b""
        self._http.close()
        return Expected(frozenset({"CANCELLED"}))

    def http_invalid(self, job: Job) -> Expected:
        faults = [b"{", b"[" * 99, job.json(top_p=2), job.json(prompt=[-1]), job.json(unknown=1)]
        assert json.load(self._post(job, job.rng.choice(faults), status=400))["error"]
        return REFUSED

    def _call(self, method, job, request, timeout=PATIENCE_SECONDS):
        return method(request, timeout=timeout, metadata=[("x-request-id", job.id)])

    def _post(self, job, body, status=200):
        send(self._http, "/v1/completions", body, x_request_id=job.id)
        response = self._http.getresponse()
        assert response.status == status, response.read()
        return response

    @staticmethod
    def _check_events(events: bytes) -> None:
        assert events.count(b'"finish_reason":"length"') == 1
        assert events.endswith(b"data: [DONE]\n\n")


MIX = {
    Client.grpc_whole: 16,
    Client.grpc_stream: 14,
    Client.grpc_slow_reader: 2,
    Client.grpc_cancel: 6,
    Client.grpc_deadline: 8,
    Client.grpc_invalid: 6,
    Client.http_whole: 16,
    Client.http_stream: 16,
    Client.http_slow_reader: 2,
    Client.http_hang_up: 6,
    Client.http_half_a_body: 2,
    Client.http_invalid: 6,
}


def make_job(number: int) -> Job:
    """Most take a few steps, since a step may take a tenth of a second. Some share a page."""
    rng = random.Random(number)
    if 100 <= number % 400 < 104:  # Any two of these outgrow the pool.
        kind = rng.choice([Client.grpc_stream, Client.http_stream])
        return Job(f"soak-{number}", kind, rng.choices(range(1000), k=63), 36, rng)
    (kind,) = rng.choices(list(MIX), list(MIX.values()))
    shared = [rng.randrange(4)] * 32 if rng.random() < 0.2 else []
    return Job(f"soak-{number}", kind, [*shared, rng.randrange(1000)], rng.randint(1, 4), rng)


def write_small_models(folder: Path) -> list[str]:
    """The example's configs at a size whose steps cost less than their requests."""
    small = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1}
    target, draft = (json.loads((d / "config.json").read_text()) for d in (TARGET, DRAFT))
    target["text_config"] |= small | {"num_key_value_heads": 1, "num_hidden_layers": 1}
    target["text_config"] |= {"moe_intermediate_size": 128}
    draft |= small | {"num_hidden_layers": 1, "num_target_layers": 1}
    draft["layer_types"].pop()
    draft["dflash_config"]["target_layer_ids"] = [0]
    for name, source, config in (("model", TARGET, target), ("draft", DRAFT, draft)):
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors*"))
        (folder / name / "config.json").write_text(json.dumps(config))
    flags = [f"--model={folder}/model", f"--draft-model={folder}/draft", "--load-format=dummy"]
    return [*flags, "--kv-offloading-size=0.001"]


@dataclass
class Daemon:
    pids: list[int]
    grpc_address: str
    http_address: str


@contextmanager
def serve(flags: list[str], log: Path) -> Iterator[Daemon]:
    command = [BIN / "kdtree-server", "--grpc-port=0", "--http-port=0", "--log-format=json"]
    command += [f"--{flag}={value}" for flag, value in CRAMPED.items()]
    with log.open("w") as errors, subprocess.Popen([*command, *flags], stderr=errors) as process:
        try:
            eventually(lambda: "ready on" in log.read_text() or process.poll() is not None)
            start = log.read_text()
            assert process.poll() is None, start
            followers = map(int, re.findall(r"as process (\d+)", start))
            addresses = re.search(r"listening on (\S+) .* http://(\S+);", start).groups()
            yield Daemon([process.pid, *followers], *addresses)
            process.terminate()
            assert process.wait(PATIENCE_SECONDS) == 0
        except BaseException:
            print(log.read_text()[-2000:])
            raise
        finally:
            process.kill()


def run_round(
    daemon: Daemon, numbers: Iterator[int], goes_on: Callable[[int], bool]
) -> dict[str, Expected]:
    """Each client sends a request, and then others while `goes_on` with its last one's number."""

    def run_client(_: int) -> dict[str, Expected]:
        ends = {}
        with closing(Client(channel, daemon.http_address)) as client:
            for number in numbers:
                job = make_job(number)
                ends[job.id] = client.run(job)
                if not goes_on(number):
                    break
        return ends

    with (
        grpc.insecure_channel(daemon.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        by_client = pool.map(run_client, range(CLIENTS))
        return {key: end for ends in by_client for key, end in ends.items()}


def until(share: float, start: float, options: argparse.Namespace) -> Callable[[int], bool]:
    """A round ends at a share of the whole, so a slow one shortens the next."""
    if options.seconds is None:
        return lambda number: number + CLIENTS < share * options.requests
    return lambda _: time.monotonic() < start + share * options.seconds


def check_log(log: Path, expected: dict[str, Expected]) -> Counter[str]:
    """Each request has ended once, as its client saw it end. Returns how many had each status."""
    ends = {}
    with log.open() as lines:
        for line in map(json.loads, lines):
            if line["message"] == "request":
                assert line["id"] not in ends, f"{line['id']} ended twice"
                ends[line["id"]] = (line["status"], line.get("completion_tokens"))
    assert ends.keys() <= expected.keys()
    for key, wanted in expected.items():
        status, tokens = ends.get(key, (None, None))
        assert status in wanted.statuses and wanted.tokens in (None, tokens), (key, status, tokens)
    return Counter(status for status, _ in ends.values())


def soak(options: argparse.Namespace, server_flags: list[str], folder: Path) -> None:
    example = [f"--model={TARGET}", f"--draft-model={DRAFT}", "--kv-offloading-size=0.01"]
    flags = (example if options.example else write_small_models(folder)) + server_flags
    expected, resident, open_files, numbers = {}, [], [], count()
    warm = options.rounds // 3  # Pools and allocators grow to their working size in these.
    launch = time.monotonic()
    with serve(flags, folder / "log") as daemon:
        start = time.monotonic()
        print(f"ready in {start - launch:.0f} s", flush=True)
        for done in range(1, options.rounds + 1):
            expected |= run_round(daemon, numbers, until(done / options.rounds, start, options))
            metrics = when_clean(daemon.http_address)
            resident.append([memory(pid, "RssAnon") for pid in daemon.pids])
            if done > warm:  # The last connections may still be closing.
                eventually(lambda: sum(map(descriptors, daemon.pids)) <= max(open_files[:warm]))
            open_files.append(sum(map(descriptors, daemon.pids)))
            sizes = " + ".join(f"{size / 2**20:.1f}" for size in resident[-1])
            print(
                f"{time.monotonic() - start:4.0f} s, {len(expected):6} requests:",
                f"{sizes} MiB, {open_files[-1]} descriptors",
                flush=True,
            )
        assert ask(daemon.http_address, "/health").status == 200

    statuses = check_log(folder / "log", expected)
    counters = ["num_preemptions", "prefix_cache_hits", "spec_decode_num_drafts"]
    counters += ["spec_decode_num_accepted_tokens"] if options.example else []
    reached = {name: int(metrics(f"vllm:{name}_total")) for name in counters}
    reached |= {status: statuses[status] for status in STATUSES}
    steps = sum(metrics(f"kdtree_{kind}_step_seconds_count") for kind in ("decode", "prefill"))
    print(f"{steps:.0f} steps;", reached)
    assert statuses.total() == metrics("kdtree_requests_total")
    for sizes in zip(*resident, strict=True):
        assert sizes[-1] <= max(sizes[:warm]) + MEMORY_SLACK
    assert all(reached.values()), "it was too short to reach every part of the server"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--requests", type=int, default=100_000, help="how many to send")
    size.add_argument("--seconds", type=float, help="or for how long")
    parser.add_argument(
        "--rounds", type=int, default=10, help="of at least 3; the server is checked after each"
    )
    parser.add_argument(
        "--example", action="store_true", help="serve tiny-kimi, as a GPU must, not a smaller model"
    )
    options, server_flags = parser.parse_known_args()
    if options.rounds < 3:
        parser.error("--rounds must be at least 3")
    with tempfile.TemporaryDirectory() as folder:
        soak(options, server_flags, Path(folder))


if __name__ == "__main__":
    main()
