"""API keys, on both protocols and in the `kdtree` command."""

import http.client
import json
import subprocess
from contextlib import closing
from pathlib import Path

import grpc
import openai
import pytest
import web
from api import Client, request
from paths import BIN
from processes import memory

VARIABLE = "KDTREE_API_KEY"
KEYS = ["sk-first_0123456789", "c2Vjb25k+a2V5/=="]
WRONG = ["sk-wrong", KEYS[0][:-1], KEYS[0] + "0", KEYS[0].upper()]


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    """As Windows would save it."""
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_bytes(f"\ufeff{KEYS[0]}\r\n\r\n  {KEYS[1]} \r\n\r\n".encode())
    return path


@pytest.fixture(scope="module")
def locked(serve, key_file):
    with serve(api_key_file=key_file) as server:
        yield server


def ask(server, method, path, headers):
    """Sends only a request's head, and returns the response and its JSON."""
    with closing(http.client.HTTPConnection(server.http_address, timeout=60)) as connection:
        connection.request(method, path, headers={"Content-Type": "application/json", **headers})
        response = connection.getresponse()
        return response, json.load(response)


def assert_refused(call):
    with pytest.raises(grpc.RpcError) as refusal:
        call()
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("key", [None, *WRONG])
def test_every_rpc_needs_a_right_key(locked, key):
    client = Client(locked.address, key)
    asked = request("import os", max_tokens=2)
    assert_refused(lambda: client.generate(asked))
    assert_refused(lambda: list(client.stream(asked)))
    assert_refused(lambda: client.tokenize("import os"))
    assert_refused(lambda: client.detokenize([1]))
    assert_refused(client.info)


@pytest.mark.parametrize("header", [None, "Bearer", KEYS[0], *(f"Bearer {key}" for key in WRONG)])
def test_every_path_needs_a_right_key(locked, header):
    posts = ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]
    for method, path in [("GET", "/v1/models"), *(("POST", path) for path in posts)]:
        response, body = ask(locked, method, path, {"Authorization": header} if header else {})
        assert response.status == 401
        assert response.headers["WWW-Authenticate"] == "Bearer"
        assert "API key" in body["error"].pop("message")
        assert body == {
            "error": {"type": "invalid_request_error", "param": None, "code": "invalid_api_key"}
        }


@pytest.mark.filterwarnings("ignore:deprecated")  # The package, of /v1/completions.
@pytest.mark.parametrize("key", KEYS)
def test_each_key_opens_both_protocols(locked, key):
    answer = Client(locked.address, key).generate(request("import os", max_tokens=8))
    assert answer.text
    with openai.OpenAI(
        base_url=f"http://{locked.http_address}/v1",
        api_key=key,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as sdk:
        model = sdk.models.list().data[0].id
        over_http = sdk.completions.create(
            model=model, prompt="import os", max_tokens=8, temperature=0
        )
    assert over_http.choices[0].text == answer.text
    assert ask(locked, "GET", "/v1/models", {"Authorization": f"bearer  {key}"})[0].status == 200


@pytest.mark.parametrize(("method", "path"), [("POST", "/v1/completions"), ("GET", "/health")])
def test_the_refusal_does_not_wait_for_the_body(locked, method, path):
    assert ask(locked, method, path, {"Content-Length": str(30 << 20)})[0].status == 401


def test_a_strangers_huge_request_is_not_read_and_harms_no_call(locked):
    endless = request("x", ignore_eos=True)
    client = Client(locked.address, KEYS[0])
    calls = [client.start(endless) for _ in range(64)]
    generate = locked.client.channel.unary_unary("/kdtree.v1.Inference/Generate")
    before = memory(locked.process.pid, "VmHWM")
    assert_refused(lambda: generate(bytes(600 << 20), timeout=120))
    assert memory(locked.process.pid, "VmHWM") < before + (128 << 20)
    assert all(call.cancel() or call.code() == grpc.StatusCode.OK for call in calls)


def test_probes_need_no_key(locked):
    for path in ("/health", "/health/live", "/metrics"):
        assert web.ask(locked.http_address, path).status == 200
    check = locked.client.channel.unary_unary("/grpc.health.v1.Health/Check")
    assert check(b"", timeout=60) == b"\x08\x01"  # SERVING.


def test_a_key_from_the_environment_stays_out_of_logs_and_command_lines(
    serve_processes, monkeypatch
):
    monkeypatch.setenv(VARIABLE, KEYS[0])
    with serve_processes(2) as server:
        assert Client(server.address, KEYS[0]).generate(request("import os", max_tokens=2)).text
        assert_refused(Client(server.address, KEYS[1]).info)
        response, _ = ask(server, "GET", "/v1/models", {"Authorization": f"Bearer {KEYS[1]}"})
        assert response.status == 401
        follower = server.wait_for_log(r"started rank 1 as process (\d+)")[1]
        command_line = Path(f"/proc/{follower}/cmdline").read_text()
        server.process.terminate()
        assert server.wait_for_exit() == 0
    assert "--model" in command_line
    assert not any(key in server.log + command_line for key in KEYS)


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"", "holds no API key"),
        (b"\xef\xbb\xbf\r\n \r\n", "holds no API key"),
        (f"\n{KEYS[0]} # Ours.\n".encode(), "line 2 is not an API key"),
        (KEYS[0].encode("utf-16"), "UTF-8"),
        (b"k" * 1025, "up to 1024"),
        (b"k\n" * (1 << 20), "over the limit"),
        (None, "No such file"),
    ],
    ids=["empty", "blank", "comment", "utf-16", "long", "large", "missing"],
)
def test_a_bad_key_file_stops_the_server(serve, tmp_path, contents, complaint):
    if contents is not None:
        (tmp_path / "keys").write_bytes(contents)
    with serve(api_key_file=tmp_path / "keys") as server:
        assert server.wait_for_exit() == 2
    assert complaint in server.log
    assert KEYS[0] not in server.log


def test_an_empty_variable_stops_the_server(serve, monkeypatch):
    monkeypatch.setenv(VARIABLE, "")
    with serve() as server:
        assert server.wait_for_exit() == 2
    assert f"{VARIABLE}: holds no API key" in server.log


def test_a_key_on_the_command_line_is_refused_unquoted(serve):
    with serve(api_key=KEYS[0]) as server:
        assert server.wait_for_exit() == 2
    assert "--api-key-file" in server.log
    assert KEYS[0] not in server.log


def test_the_command_sends_a_key_from_the_environment_or_a_file(locked, key_file, monkeypatch):
    def generate(*flags):
        command = [BIN / "kdtree", "generate", "import os", "--max-tokens=4", *flags]
        return subprocess.run(
            [*command, "--target", locked.address], capture_output=True, text=True, timeout=120
        )

    refused = generate()
    assert refused.returncode == 1
    assert "needs an API key" in refused.stderr
    monkeypatch.setenv(VARIABLE, KEYS[1])
    assert generate().returncode == 0
    monkeypatch.setenv(VARIABLE, WRONG[0])
    assert "the API key is wrong" in generate().stderr
    assert generate("--api-key-file", key_file).returncode == 0
    assert generate("--api-key-file", key_file.with_name("missing")).returncode == 2
