import json
import os
import shutil
from contextlib import ExitStack

import pytest
from api import request
from baseline import BACKENDS
from paths import CONFORMANCE_DATA, DRAFT, PROMPTS, TARGET
from server_process import SMALL, Server


def pytest_configure():
    # A developer's own key would lock every server that the tests start.
    os.environ.pop("KDTREE_API_KEY", None)


def pytest_addoption(parser):
    parser.addoption("--device", choices=BACKENDS, default="cpu", help="the back end to test")


@pytest.fixture(scope="session")
def backend(pytestconfig):
    return BACKENDS[pytestconfig.getoption("device")]


@pytest.fixture(scope="session")
def serve(backend):
    """Starts a server, of tiny-kimi by default, small enough that several share a GPU."""
    defaults = {
        "model": TARGET,
        "device": backend.name,
        "max_model_len": 512,
        "max_num_seqs": 32,
        "kv_cache_tokens": 16384,
    }
    return lambda **flags: Server(**{**defaults, **flags})


@pytest.fixture
def serve_processes(serve, backend):
    """Starts a server whose ranks are processes."""
    layout = {"share_gpu": True} if backend.name == "cuda" else {"process_per_rank": True}
    return lambda ranks, **flags: serve(tensor_parallel_size=ranks, **{**SMALL, **layout, **flags})


@pytest.fixture(scope="session")
def servers(serve):
    """The servers that tests share. They load side by side."""
    with ExitStack() as stack:
        # Tests repeat prompts to compare answers, and mean each to be computed in full.
        cold = {"no_enable_prefix_caching": True}
        drafting = {**cold, "draft_model": DRAFT}
        flags = {
            "off": cold,
            "chain": {**drafting, "speculation": "chain"},
            "tree": {**drafting, "speculation": "tree:16", "served_model_name": "tiny"},
            "auto": drafting,
            # Room for few requests at a time, and prompts are cached and read in several steps.
            "cramped": {
                "draft_model": DRAFT,
                "speculation": "tree:7",
                "max_model_len": 128,
                "kv_cache_tokens": 256,
                "kv_offloading_size": 0,
                "max_num_batched_tokens": 24,
            },
        }
        started = {name: stack.enter_context(serve(**own)) for name, own in flags.items()}
        yield started
        for name, server in started.items():
            server.process.terminate()
            assert server.wait_for_exit() == 0, f"the {name} server did not stop cleanly"


@pytest.fixture(scope="session")
def off(servers):
    return servers["off"].client


@pytest.fixture(scope="session")
def tree(servers):
    return servers["tree"].client


@pytest.fixture(scope="session")
def cramped(servers):
    return servers["cramped"].client


@pytest.fixture(scope="session")
def prompts():
    """Fifty prompts that tiny-kimi was not trained on."""
    return [json.loads(line)["prompt"] for line in PROMPTS.read_text().splitlines()[:50]]


@pytest.fixture(scope="session")
def baselines(off, prompts):
    """Each prompt's 96 greedy tokens, alone on a server without speculation."""
    return [
        off.generate(request(prompt, max_tokens=96, ignore_eos=True, logprobs=5))
        for prompt in prompts
    ]


@pytest.fixture(scope="session")
def conformance_data():
    if not CONFORMANCE_DATA.exists():
        pytest.skip(f"no conformance data at {CONFORMANCE_DATA}")
    return CONFORMANCE_DATA


@pytest.fixture
def real_vocabulary(conformance_data, tmp_path):
    """A folder without weights, for a small model with Kimi's own tokenizer."""
    config = json.loads((conformance_data / "golden/k26-int4/config.json").read_text())
    config["text_config"]["vocab_size"] = 163840
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(conformance_data / "tokenizer" / name, tmp_path)
    return tmp_path


@pytest.fixture
def report(capsys):
    """Prints a measurement even when the test passes."""

    def show(line):
        with capsys.disabled():
            print(f"\n  {line}", end=" ")

    return show
