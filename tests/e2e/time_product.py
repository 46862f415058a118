"""Times the whole product: `kdtree bench`, over both protocols, against K2.6's projection.

    python tests/e2e/time_product.py [--link pcie] [--layers 13] [--json FILE]

The server is kdtree-projected-server: one rank of eight, with random weights and a scripted
drafter. Each figure has a bare one beside it: that of the same steps on a clock that stops
whenever the GPU does. It needs the tokenizer and the configs of KDTREE_CONFORMANCE_DATA.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from statistics import mean

from paths import BIN, CONFORMANCE_DATA
from server_process import Server
from web import when_clean

PROSE = (
    "The worker takes a job from the queue, releases the lock, and only then marks the job as "
    "done. A second worker that wakes in between finds the same job, and runs it again. "
)
FINDING = {
    "blocking": True,
    "comment": 'The lock is released before "done" is set.\nHold it until then.',
    "kind": "bug",
    "line": 214,
    "path": "src/queue/worker.py",
}
FINDING_SCHEMA = {
    "type": "object",
    "properties": {
        "blocking": {"type": "boolean"},
        "comment": {"type": "string"},
        "kind": {"enum": ["bug", "style", "question"]},
        "line": {"type": "integer", "minimum": 1},
        "path": {"type": "string"},
    },
    "required": ["comment", "path"],
}
TOOL = {
    "name": "report",
    "description": "Reports what a review has found.",
    "strict": True,
    "parameters": {"properties": {"findings": {"type": "array", "items": FINDING_SCHEMA}}},
}
CALL = (
    f"{PROSE}</think><|tool_calls_section_begin|><|tool_call_begin|>functions.report:0"
    f"<|tool_call_argument_begin|>{json.dumps({'findings': 5 * [FINDING]})}"
    "<|tool_call_end|><|tool_calls_section_end|><|im_end|>"
)


@dataclass(frozen=True)
class Workload:
    """One stream of requests, or several that start together. Its answers are of one length."""

    name: str
    flags: str
    streams: int = 1
    conversations: int = 1


# Large steps come first, as they teach `auto` in the least time.
WORKLOADS = [
    Workload("batch", "--chat --prompt-tokens 256 --max-tokens 256", 128, 128),
    Workload("tools", "--prompts tools.jsonl --temperature 1 --max-tokens 1024", 32, 32),
    Workload("chat", "--chat --prompt-tokens 200 --max-tokens 256", conversations=6),
    Workload("agent", "--chat --prefix-tokens 100000 --prompt-tokens 500 --turns 5"),
]


@dataclass
class Times:
    """Of a request, in seconds."""

    arrival: float
    first: float
    last: float = 0


def write_models(folder: Path, layers: int) -> dict[str, object]:
    """Returns the server's flags. A model cut short keeps its taps, spread over the rest."""
    target = json.loads((CONFORMANCE_DATA / "configs/Kimi-K2.6/config.json").read_text())
    draft = json.loads((CONFORMANCE_DATA / "drafters/kimi-k2.7-code-dflash.json").read_text())
    taps = draft["dflash_config"]["target_layer_ids"]
    taps[:] = [tap * layers // draft["num_target_layers"] for tap in taps]
    target["text_config"]["num_hidden_layers"] = draft["num_target_layers"] = layers
    for name, config in (("model", target), ("draft", draft)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(CONFORMANCE_DATA / "tokenizer" / name, folder / "model")
    return {
        "model": folder / "model",
        "draft_model": folder / "draft",
        "load_format": "dummy",
        "chat_format": "kimi-k2.6",
        "device": "cuda",
        "max_model_len": 131072,
        "kv_cache_tokens": 147456,
        "kv_offloading_size": 16,
    }


def serve(link: str, **flags: object) -> Server:
    answer = f"{PROSE}</think>{20 * PROSE}"
    return Server(BIN / "kdtree-projected-server", link, answer, CALL, **flags)


def write_tool_prompts(folder: Path, count: int) -> None:
    chats = (
        {
            "messages": [{"role": "user", "content": f"Review change {i}. {8 * PROSE}"}],
            "tools": [{"type": "function", "function": TOOL}],
        }
        for i in range(count)
    )
    (folder / "tools.jsonl").write_text("\n".join(map(json.dumps, chats)))


def bare_times(log: str, streams: int, tokens: int) -> Iterator[Times]:
    """From the server's lines for each step. They start with the load test's short warm-up."""
    steps = re.findall(r"^step (\S+) (\d+)(.*)$", log, re.MULTILINE)[1:]
    clock, arrival, due, answers = 0.0, 0.0, 0, {}
    for seconds, prompt_tokens, lengths in dropwhile(lambda step: step[1] == "0", steps):
        if due == 0 and prompt_tokens != "0":
            arrival, due = clock, streams
        clock += float(seconds)
        for slot, length in re.findall(r"(\d+):(\d+)", lengths):
            if length == "1":
                answers[slot] = Times(arrival, clock)
            elif int(length) >= tokens and (times := answers.pop(slot, None)):
                times.last = clock
                due -= 1
                yield times


def client_times(sample: dict) -> Times:
    arrival = sample["arrival_s"]
    return Times(arrival, arrival + sample["chunks_ms"][0] / 1e3, arrival + sample["end_ms"] / 1e3)


def speeds(requests: list[Times], tokens: int, prefix: str = "") -> dict[str, float]:
    span = max(times.last for times in requests) - min(times.arrival for times in requests)
    return {
        f"{prefix}ttft_ms": 1e3 * mean(times.first - times.arrival for times in requests),
        f"{prefix}itl_ms": 1e3
        * mean(times.last - times.first for times in requests)
        / (tokens - 1),
        f"{prefix}tok_s": len(requests) * tokens / span,
    }


def measure(server: Server, workload: Workload, protocol: str, folder: Path) -> Iterator[dict]:
    """A conversation's first turn is cold, so its later ones get a line of their own."""
    write_tool_prompts(folder, workload.conversations)
    addresses = {
        "gRPC": f"--target={server.address}",
        "HTTP": f"--url=http://{server.http_address}",
    }
    command = [BIN / "kdtree", "bench", addresses[protocol], "--save=run.json"]
    command += [f"--concurrency={workload.streams}", f"--conversations={workload.conversations}"]
    logged = len(server.log)
    done = subprocess.run(
        [*command, *workload.flags.split()], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr + server.log[-2000:]
    when_clean(server.http_address)

    samples = json.loads((folder / "run.json").read_text())["levels"][0]["samples"]
    (tokens,) = {sample["usage"]["completion_tokens"] for sample in samples}
    bare = bare_times(server.log[logged:], workload.streams, tokens)
    pairs = list(zip(samples, bare, strict=True))
    for suffix, later in (("", False), (", cached", True)):
        if own := [pair for pair in pairs if (pair[0].get("turn", 0) > 0) == later]:
            usages = [sample["usage"] for sample, _ in own]
            yield {
                "workload": workload.name + suffix,
                "api": protocol,
                "streams": workload.streams,
                "prompt": mean(usage["prompt_tokens"] for usage in usages),
                "cached": mean(usage.get("cached_tokens", 0) for usage in usages),
                "answer": tokens,
                "per_pass": tokens / mean(usage["target_forwards"] for usage in usages),
                **speeds([client_times(sample) for sample, _ in own], tokens),
                **speeds([times for _, times in own], tokens, "bare_"),
            }


HEADING = (
    "workload       api   streams  prompt  cached  answer  per pass"
    "   TTFT ms    bare   ITL ms    bare  tokens/s    bare"
)
LINE = (
    "{workload:15}{api:6}{streams:7}{prompt:8.0f}{cached:8.0f}{answer:8}{per_pass:10.2f}"
    "{ttft_ms:10.1f}{bare_ttft_ms:8.1f}{itl_ms:9.3f}{bare_itl_ms:8.3f}{tok_s:10.0f}{bare_tok_s:8.0f}"
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--link", choices=["none", "nvlink", "pcie"], default="nvlink")
    parser.add_argument("--layers", type=int, choices=range(12, 62), metavar="12..61", default=61)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as name:
        start = time.monotonic()
        with serve(options.link, **write_models(Path(name), options.layers)) as server:
            device = server.client.info().device
            print(f"{device}, {options.layers} layers, simulated link: {options.link};", end=" ")
            print(f"ready in {time.monotonic() - start:.1f} s\n{HEADING}", flush=True)
            for workload in WORKLOADS:
                for protocol in ("gRPC", "HTTP"):
                    for figures in measure(server, workload, protocol, Path(name)):
                        print(LINE.format(**figures), flush=True)
                        results.append(figures)
    if options.json:
        report = {"device": device, "simulated_link": options.link, "results": results}
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
