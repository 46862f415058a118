"""Times what needs no GPU: start-up, tokenising through both protocols, and the CPU back end.

    python tests/e2e/time_host.py

Each figure is the server's CPU time, which other work on the machine hardly changes. Kimi's
tokenizer is that of KDTREE_CONFORMANCE_DATA, and the text is this repository's.
"""

import json
from collections.abc import Callable

from api import request
from paths import BIN, CONFORMANCE_DATA, DRAFT, PROMPTS, ROOT, TARGET
from processes import cpu_seconds
from server_process import Server
from web import ask

TEXT_BYTES = 400_000  # About 100,000 tokens.
REPEATS = 10


def show(what: str, figure: str) -> None:
    print(f"{what:52}{figure}", flush=True)


def show_start_up(what: str, server: Server) -> None:
    server.wait_for_log("ready on")
    show(f"start-up, {what}", f"{1e3 * cpu_seconds(server.process.pid):.0f} ms")


def show_rate(what: str, server: Server, count_tokens: Callable[[], int]) -> None:
    before = cpu_seconds(server.process.pid)
    tokens = count_tokens()
    show(what, f"{tokens / (cpu_seconds(server.process.pid) - before):,.0f} tokens/s")


def time_tokenising() -> None:
    files = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("engine/**/*.cc")])
    text = "".join(file.read_text() for file in files)[:TEXT_BYTES]
    model = CONFORMANCE_DATA / "tokenizer"
    if not model.exists():
        return show("tokenising", f"skipped: there is no {model}")
    with Server(BIN / "kdtree-paced-server", model=model) as server:
        show_start_up("Kimi's tokenizer and no model", server)
        for protocol, tokenize in {
            "gRPC": lambda: len(server.client.tokenize(text)),
            "HTTP": lambda: ask(server.http_address, "/tokenize", {"prompt": text}).json()["count"],
        }.items():
            repeat = lambda once=tokenize: sum(once() for _ in range(REPEATS))  # noqa: E731
            show_rate(f"tokenising {tokenize():,} tokens over {protocol}", server, repeat)


def time_cpu_back_end(speculation: str) -> None:
    prompts = [json.loads(line)["prompt"] for line in PROMPTS.read_text().splitlines()[:16]]
    with Server(model=TARGET, draft_model=DRAFT, speculation=speculation, device="cpu") as server:
        show_start_up(f"tiny-kimi with speculation {speculation}", server)

        def decode(streams: int, tokens: int) -> int:
            asked = [request(one, max_tokens=tokens, ignore_eos=True) for one in prompts[:streams]]
            return sum(len(answer.token_ids) for answer in server.client.generate_together(asked))

        show_rate("  decoding 1 stream", server, lambda: decode(1, 256))
        show_rate("  decoding 16 streams", server, lambda: decode(16, 64))
        read = lambda: server.client.generate(request(range(1024), max_tokens=1))  # noqa: E731
        show_rate("  reading a prompt of 1,024", server, lambda: read().usage.prompt_tokens)


if __name__ == "__main__":
    time_tokenising()
    for way in ("off", "auto", "tree:16"):
        time_cpu_back_end(way)
