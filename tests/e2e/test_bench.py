"""`kdtree bench`, against real servers and against streams as other servers write them."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from paths import BIN, PROMPTS


@pytest.fixture
def bench(tmp_path):
    """Runs in an empty folder. The result has the JSON report's `levels`."""

    def run(*arguments):
        command = [BIN / "kdtree", "bench", "--json=out.json", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        figures = tmp_path / "out.json"
        done.levels = json.loads(figures.read_text())["levels"] if "TTFT" in done.stdout else []
        return done

    return run


def address(server, protocol):
    if protocol == "grpc":
        return f"--target={server.address}"
    return f"--url=http://{server.http_address}/v1/"


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_sweep_counts_what_the_server_counts(bench, servers, protocol):
    done = bench(
        address(servers["tree"], protocol),
        *("--prompt-tokens=20", "--max-tokens=12", "--concurrency=1,3", "--conversations=3"),
    )
    assert done.returncode == 0, done.stderr
    assert "Random prompts mislead speculation" in done.stderr
    assert "3 at once: 3/3 done" in done.stderr
    assert len(done.levels) == 2
    for level in done.levels:
        summary = level["summary"]
        assert (summary["succeeded"], summary["failed"]) == (3, 0)
        assert (summary["mean_prompt_tokens"], summary["mean_output_tokens"]) == (20, 12)
        assert summary["tokens_per_pass"] >= 1


def test_a_saved_run_is_replayed_on_another_server_and_protocol(bench, servers, backend, tmp_path):
    load = ("--prompts", PROMPTS, "--max-tokens=16", "--rate=50,100", "--conversations=4")
    saved = bench(address(servers["off"], "http"), *load, "--save=run.json")
    assert (saved.returncode, "mislead" in saved.stderr) == (0, False)

    record = json.loads((tmp_path / "run.json").read_text())
    record["levels"][1]["samples"][2]["text"] = "<script>"
    (tmp_path / "run.json").write_text("\ufeff" + json.dumps(record, indent=1), newline="\r\n")
    done = bench(address(servers["tree"], "grpc"), "--compare=run.json", "--html=out.html")
    assert done.returncode == 0, done.stderr
    assert [level["agreement"]["compared"] for level in done.levels] == [4, 4]
    if backend.name == "cpu":
        assert [level["agreement"]["identical"] for level in done.levels] == [4, 3]
    assert done.levels[0]["saved_summary"] == saved.levels[0]["summary"]
    assert done.levels[0]["summary"]["tokens_per_pass"] > 1
    assert saved.levels[0]["summary"]["tokens_per_pass"] == 1
    page = (tmp_path / "out.html").read_text()
    assert page.count("<figure>") == 6
    assert "<script>" not in page

    assert (
        "named twice"
        in bench(address(servers["off"], "grpc"), "--compare=run.json", "--save=./run.json").stderr
    )


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_turns_find_the_cache_and_each_level_starts_cold(bench, serve, protocol):
    with serve() as server:
        done = bench(
            address(server, protocol),
            *("--chat", "--turns=2", "--prefix-tokens=130", "--prompt-tokens=8", "--max-tokens=4"),
            *("--concurrency=1,1", "--conversations=2"),
        )
    first, second = (level["summary"] for level in done.levels)
    assert first["succeeded"] == 4
    assert 0.5 < first["cached_share"] == second["cached_share"] < 0.8


def test_failed_requests_are_reported_and_fail_the_run(bench, servers, tmp_path):
    (tmp_path / "p.txt").write_text("short\n" + "long " * 1000)
    done = bench(
        address(servers["off"], "grpc"), "--prompts=p.txt", "--max-tokens=2", "--conversations=4"
    )
    assert done.returncode == 1
    assert "2 failed with INVALID_ARGUMENT" in done.stdout
    assert done.levels[0]["summary"]["succeeded"] == 2


@pytest.mark.parametrize(
    "flags",
    [
        ["--rate=nan"],
        ["--concurrency=0"],
        ["--rate=1", "--concurrency=2"],
        ["--compare=run.json", "--max-tokens=2"],
        ["--prompts=p.txt", "--prompt-tokens=2"],
        ["--model=m"],
    ],
)
def test_flags_that_cannot_apply_are_refused(bench, servers, flags):
    assert bench(address(servers["off"], "grpc"), *flags).returncode == 2


ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}], "usage": None}
THOUGHT = {"choices": [{"delta": {"reasoning_content": "hm", "content": None}}]}
WORDS = {"choices": [{"delta": {"content": "many words"}, "finish_reason": "stop"}]}
USAGE = {
    "choices": [],
    "usage": {"prompt_tokens": 5, "completion_tokens": 8, "prompt_tokens_details": None},
}


@pytest.fixture
def other_server():
    """Answers any POST with its `events`, a byte at a time, and keeps the `bodies`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            lines = (e if isinstance(e, str) else json.dumps(e) for e in server.events)
            for byte in (": hi\r\n\r\n" + "".join(f"data:{e}\r\n\r\n" for e in lines)).encode():
                self.wfile.write(bytes([byte]))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        server.flags = [f"--url=http://127.0.0.1:{server.server_port}", "--model=m", "--chat"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_another_servers_stream_is_counted_from_its_usage(bench, other_server):
    other_server.events = [ROLE, THOUGHT, WORDS, USAGE, "[DONE]"]
    extra = '--extra-body={"cache_salt": null, "top_k": 1}'
    done = bench(*other_server.flags, "--conversations=1", extra)
    summary = done.levels[0]["summary"]
    assert (summary["mean_output_tokens"], summary["tokens_per_chunk"]) == (8, 4)
    assert "tokens_per_pass" not in summary
    assert (other_server.bodies[-1]["top_k"], "cache_salt" in other_server.bodies[-1]) == (1, False)


@pytest.mark.parametrize(
    ("events", "complaint"),
    [
        ([WORDS, USAGE], "ended without [DONE]"),
        ([WORDS, "[DONE]"], "reported no usage"),
        ([WORDS, {"error": {"message": "out of memory"}}], "out of memory"),
        (["<html>"], "not JSON"),
    ],
)
def test_a_broken_stream_is_an_error(bench, other_server, events, complaint):
    other_server.events = events
    done = bench(*other_server.flags)
    assert done.returncode == 1
    assert complaint in done.stderr
