"""Each stated limit, at its edge and far past it, against a server whose memory is capped."""

import json
import resource
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import grpc
import pytest
from api import Client, join, message, request
from processes import memory
from soak import write_small_models
from web import Metrics, ask, connect, eventually, send, when_clean

KIB, MIB = 1 << 10, 1 << 20
HEADROOM = 1024 * MIB
CODE = grpc.StatusCode


def cap_memory(pid):
    cap = memory(pid, "VmData") + HEADROOM
    resource.prlimit(pid, resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))


@pytest.fixture(scope="module")
def narrow(serve):
    with serve(
        device="cpu", max_num_seqs=1, max_model_len=4096, disable_log_requests=True
    ) as server:
        assert server.address
        yield server


@pytest.fixture
def capped(narrow):
    """It may take only HEADROOM more memory, and must be clean and serving after the test."""
    cap_memory(narrow.process.pid)
    yield narrow
    when_clean(narrow.http_address)
    assert narrow.client.generate(request("import", max_tokens=1)).token_ids


def completion(members):
    return "/v1/completions", f'{{"prompt": "x", "max_tokens": 1, {members}}}'.encode()


def chat(messages=1, tool=None):
    turns = ",".join(['{"role":"user","content":""}'] * messages)
    listed = json.dumps(tool and [{"type": "function", "function": tool}])
    return "/tokenize", f'{{"messages": [{turns}], "tools": {listed}}}'.encode()


def answer_that_fits(**schema):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    return one_token_of_a_chat(response_format=form)


def one_token_of_a_chat(**fields):
    body = {"messages": [{"role": "user", "content": ""}], "max_tokens": 1, **fields}
    return "/v1/chat/completions", json.dumps(body).encode()


def tools(count):
    return [{"type": "function", "function": {"name": f"f{i}"}} for i in range(count)]


def repeated(item, count):
    return f"[{f'{item},' * (count - 1)}{item}]"


def biases(count):
    return json.dumps(dict.fromkeys(range(count), 1))


# The most that is served, a size far above, and the request of a given size.
BODIES = {
    "levels": (64, 10**7, lambda n: completion(f'"metadata": {"[" * (n - 1)}{"]" * (n - 1)}')),
    "values": (2 * MIB - 8, 10**7, lambda n: completion(f'"metadata": {repeated("{}", n)}')),
    "choices": (128, 2**31 - 1, lambda n: completion(f'"n": {n}')),
    "stops": (64, 10**6, lambda n: completion(f'"stop": {repeated(json.dumps("a"), n)}')),
    "stop_bytes": (KIB, 30 * MIB, lambda n: completion(f'"stop": "{"a" * n}"')),
    "stop_ids": (256, 10**6, lambda n: completion(f'"stop_token_ids": {repeated(1, n)}')),
    "biases": (1024, 200_000, lambda n: completion(f'"logit_bias": {biases(n)}')),
    "salt": (KIB, 30 * MIB, lambda n: completion(f'"cache_salt": "{"a" * n}"')),
    "messages": (65536, 300_000, lambda n: chat(messages=n)),
    "tool_name": (256, 30 * MIB, lambda n: chat(tool={"name": "a" * n})),
    "tool_bytes": (
        4 * MIB - 16,
        30 * MIB,
        lambda n: chat(tool={"name": "a", "description": "import  " * (n // 8)}),
    ),
    "schema_bytes": (MIB - 32, 30 * MIB, lambda n: answer_that_fits(description="a" * n)),
    "schema_values": (19_990, 10**6, lambda n: answer_that_fits(examples=[1] * n)),
    "subschemas": (1999, 9000, lambda n: answer_that_fits(anyOf=[{"type": "null"}] * n)),
    "properties": (
        512,
        15_000,
        lambda n: answer_that_fits(properties=dict.fromkeys(range(n), True)),
    ),
    "property_name": (KIB, 10**6, lambda n: answer_that_fits(properties={"a" * n: True})),
    "listed_bytes": (64 * KIB - 2, 10**6, lambda n: answer_that_fits(const="a" * n)),
    "pattern_bytes": (4 * KIB - 4, 10**6, lambda n: answer_that_fits(pattern=f"^[{'a' * n}]$")),
    "counted": (1024, 10**9, lambda n: answer_that_fits(minLength=n)),
    "detokenize": (
        MIB,
        10**7,
        lambda n: ("/detokenize", f'{{"tokens": {repeated(1, n)}}}'.encode()),
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_limit_on_what_a_body_holds(name, capped):
    most, far_above, build = BODIES[name]
    assert ask(capped.http_address, *build(most)).status == 200
    refusal = ask(capped.http_address, *build(far_above))
    assert refusal.status == 400
    assert len(refusal.body) < KIB


def test_the_number_of_tools(capped):
    """So many do not fit the example's context, so only the complaints tell the cases apart."""
    for count, complaint in ((1024, "context length"), (100_000, "the limit is 1024")):
        refusal = ask(capped.http_address, *one_token_of_a_chat(tools=tools(count)))
        assert refusal.status == 400
        assert complaint in refusal.json()["error"]["message"]


def test_the_log_probabilities_of_prompts(serve, tmp_path):
    write_small_models(tmp_path)
    flags = {"device": "cpu", "load_format": "dummy", "max_model_len": 4096}
    with serve(model=tmp_path / "model", **flags) as server:
        address = server.http_address
        cap_memory(server.process.pid)
        for tokens, status in ((MIB // 128 // 21, 200), (4000, 400)):
            body = {"prompt": [[1] * tokens] * 128, "max_tokens": 1, "echo": True, "logprobs": 20}
            assert ask(address, "/v1/completions", body).status == status


def test_4_7_the_largest_body_as_one_prompt(capped):
    refusal = ask(capped.http_address, "/v1/completions", {"prompt": "a" * (32 * MIB - 99)})
    assert refusal.json()["error"]["code"] == "context_length_exceeded"


def test_the_sizes_of_a_body_and_a_head(capped):
    address = capped.http_address
    assert ask(address, "/tokenize", b'{"prompt": "x"}'.ljust(32 * MIB)).status == 200
    assert ask(address, "/tokenize", b"{", content_length=str(1 << 40)).status == 413
    assert ask(address, "/tokenize", (b" " * MIB for _ in range(128))).status == 413
    assert ask(address, "/v1/models", padding="a" * (31 * KIB)).status == 200
    assert ask(address, "/v1/models", padding="a" * (32 * MIB)).status == 431


def test_bodies_that_arrive_together(capped):
    head = {"content_length": str(32 * MIB), "expect": "100-continue"}
    statuses = Counter()
    with ExitStack() as stack:
        for _ in range(200):
            connection = stack.enter_context(closing(connect(capped.http_address)))
            send(connection, "/tokenize", b"", **head)
            status = int(connection.sock.recv(KIB).split()[1])
            statuses[status] += 1
            if status == 100:
                connection.sock.sendall(bytes(32 * MIB - 1))
        assert statuses == {100: 16, 429: 184}
        assert ask(capped.http_address, *completion('"n": 1')).status == 200


def test_the_costliest_bodies_together(capped):
    body = BODIES["values"][2](2 * MIB - 8)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: ask(capped.http_address, *body).status, range(8))) == {200}


def padded(size):
    """A request of that many bytes, which sets one field over and over."""
    filler = request(None, cache_salt="a" * 1000, sampling=None).SerializeToString()
    asked = request("x", max_tokens=1).SerializeToString()
    return filler * ((size - len(asked)) // len(filler)) + asked


def raw_generate(server):
    return Client(server.address).channel.unary_unary("/kdtree.v1.Inference/Generate")


def test_the_size_of_a_grpc_request(capped):
    codes = [
        raw_generate(capped).future(padded(size), timeout=120).code()
        for size in (8 * MIB, 9 * MIB, HEADROOM + 64 * MIB)
    ]
    assert codes == [CODE.OK, CODE.RESOURCE_EXHAUSTED, CODE.RESOURCE_EXHAUSTED]


def test_large_grpc_requests_that_arrive_together(capped):
    generate, largest = raw_generate(capped), padded(8 * MIB)
    calls = [generate.future(largest, timeout=120) for _ in range(HEADROOM // len(largest) + 32)]
    assert {call.code() for call in calls} <= {CODE.OK, CODE.RESOURCE_EXHAUSTED}


def test_requests_that_wait_hold_none_of_grpcs_buffers(capped):
    """Together they are larger than those, so gRPC would end some."""
    address, generate, largest = capped.http_address, raw_generate(capped), padded(8 * MIB)
    calls = [capped.client.start(request("x", ignore_eos=True))]
    eventually(lambda: Metrics(address)("vllm:num_requests_running"))

    def all_wait():
        return Metrics(address)("vllm:num_requests_waiting") == len(calls) - 1

    while len(calls) <= 80:
        calls += [generate.future(largest, timeout=120) for _ in range(16)]
        eventually(all_wait)
    assert calls[0].cancel()
    assert {call.code() for call in calls[1:]} == {CODE.OK}


@pytest.mark.parametrize(
    ("size", "most", "far_above"),
    [(100, 8192, 30_000), (20 * KIB, 256, 5000)],
    ids=["all", "large"],
)
def test_calls_on_one_connection(size, most, far_above, capped):
    tokenize = Client(capped.address).channel.unary_unary("/kdtree.v1.Inference/Tokenize")
    asked = message("TokenizeRequest", prompt="a " * (size // 2)).SerializeToString()

    def outcomes(count):
        calls = [tokenize.future(asked, timeout=120) for _ in range(count)]
        return {call.code() for call in calls}

    assert outcomes(most) == {CODE.OK}
    assert outcomes(far_above) - {CODE.RESOURCE_EXHAUSTED} == {CODE.OK}


def test_4_3_tokens_held_for_a_stream_that_is_not_read(serve, tmp_path):
    write_small_models(tmp_path)
    config = json.loads((tmp_path / "model/config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2**17
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    flags = {"device": "cpu", "load_format": "dummy", "kv_cache_tokens": 2**17}
    flags["max_model_len"] = 2**17
    with serve(model=tmp_path / "model", **flags) as server:
        cap_memory(server.process.pid)
        # Its window stays small.
        options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
        channel = grpc.insecure_channel(server.address, options)
        stream = channel.unary_stream("/kdtree.v1.Inference/Stream")
        for tokens, code in ((8192, CODE.OK), (100_000, CODE.RESOURCE_EXHAUSTED)):
            asked = request("x", max_tokens=tokens, ignore_eos=True, logprobs=20)
            deltas = stream(asked.SerializeToString(), timeout=120)
            next(deltas)
            eventually(lambda: not Metrics(server.http_address)("vllm:num_requests_running"))
            with suppress(grpc.RpcError):
                list(deltas)
            assert deltas.code() == code


def test_the_nesting_of_a_schema(capped):
    def render(levels):
        schema = f'{{"default": {"[" * (levels - 1)}{"]" * (levels - 1)}}}'
        tools = [{"name": "f", "parameters": schema}]
        return capped.client.render(message("Chat", messages=[{"role": "user"}], tools=tools))

    assert render(64)
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        render(10**6)


def hold(stack, address, count):
    """Opens so many connections, and returns the last."""
    host, _, port = address.rpartition(":")
    return [stack.enter_context(socket.create_connection((host, port))) for _ in range(count)][-1]


def greets(connection, seconds=60):
    """gRPC sends its settings at once on a connection that it has taken."""
    connection.settimeout(seconds)
    return connection.recv(1) != b""


def test_connections(capped):
    flood = 10_000
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < flood + 1000:
        pytest.skip(f"only {hard} files may be open")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    address = capped.http_address
    with ExitStack() as stack:
        hold(stack, address, 4095)
        last = stack.enter_context(closing(connect(address)))
        send(last, "/v1/models")
        assert last.getresponse().read().startswith(b'{"data"')
        assert ask(address, "/v1/models").status == 429
        assert ask(address, "/health").status == 200
        hold(stack, address, flood - 4096)
        send(last, "/v1/models")
        assert last.getresponse().status == 200
    assert capped.client.info().name
    with ExitStack() as stack:
        hold(stack, capped.address, 4094)
        assert greets(hold(stack, capped.address, 1))
        assert not greets(hold(stack, capped.address, 1))
        assert not greets(hold(stack, capped.address, flood - 4096))
        assert capped.client.info().name


def test_grpc_accepts_again_after_running_out_of_descriptors(serve):
    with serve(device="cpu") as server, ExitStack() as stack:
        address, pid = server.address, server.process.pid
        usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, usual[1]))
        waiting = hold(stack, address, 3)
        with pytest.raises(TimeoutError):
            greets(waiting, seconds=0.5)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
        assert greets(waiting)


def test_overload_is_refused_and_an_admitted_request_goes_on(capped, prompts):
    client, address = capped.client, capped.http_address
    alone = client.generate(request(prompts[0], max_tokens=32, ignore_eos=True))
    admitted = client.stream(request(prompts[0], ignore_eos=True))
    deltas = [next(admitted)]
    calls = [client.start(request("x")) for _ in range(1023)]
    eventually(lambda: Metrics(address)("vllm:num_requests_waiting") == 1023)
    calls.append(client.start(request("x")))
    eventually(lambda: Metrics(address)("vllm:num_requests_waiting") == 1024)

    surplus = [client.start(request("x")) for _ in range(3000)]
    assert {call.code() for call in surplus} == {CODE.RESOURCE_EXHAUSTED}
    assert ask(address, *completion('"stream": true')).status == 429
    assert ask(address, "/health").status == 200
    assert not any(call.done() for call in calls), "the refusals waited for the queue to move"

    while len(join(deltas).token_ids) < 32:
        deltas.append(next(admitted))
    assert join(deltas).token_ids[:32] == alone.token_ids[:]
    for call in [*calls, admitted]:
        call.cancel()
