"""The manual's links, flags and examples. Its addresses give way to those of the tests' servers."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from paths import BIN, PROMPTS, ROOT, TARGET
from server_process import Server

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FLAG = r"(?<![\w-])--[a-z][a-z-]*"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page, program):
    """The arguments of each of the page's calls of `program`."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = (shlex.split(line.removesuffix("&"), comments=True) for line in lines)
    return [each[1:] for each in words if each and each[0].removeprefix("build/bin/") == program]


def run(*command, **options):
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 300, **options}
    done = subprocess.run(command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def listed_flags(*command):
    return set(re.findall(FLAG, run(BIN / command[0], *command[1:], "--help")))


def readdress(text, server):
    text = text.replace("127.0.0.1:8000", server.http_address)
    return text.replace("127.0.0.1:50051", server.address)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def test_examples_use_flags_that_exist():
    for page in PAGES:
        for program, depth in (("kdtree-server", 0), ("kdtree", 1)):
            for arguments in commands(page, program):
                used = set(re.findall(FLAG, " ".join(arguments)))
                assert used <= listed_flags(program, *arguments[:depth]), (page.name, arguments)


def test_every_flag_is_described():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("flags.md", "load-testing.md"))
    programs = [["kdtree", command] for command in ("generate", "chat", "demo", "bench")]
    for program in [["kdtree-server"], *programs]:
        assert listed_flags(*program) - set(re.findall(FLAG, pages)) == set()


@pytest.fixture
def greedy(serve, tmp_path):
    """The examples leave sampling to the checkpoint."""
    model = shutil.copytree(TARGET, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0}')
    with serve(model=model, max_model_len=2048) as server:
        yield server


@pytest.fixture
def example():
    """As the guide to Kimi starts it, but on the CPU."""
    (arguments,) = (one for one in commands("docs/kimi.md", "kdtree-server") if "tree:16" in one)
    arguments = [str(ROOT / word) if word.startswith("examples/") else word for word in arguments]
    with Server(BIN / "kdtree-server", *arguments, device="cpu") as server:
        yield server


def test_the_python_examples(greedy, tmp_path):
    (protoc,) = commands("docs/api.md", "python")
    (tmp_path / "proto").symlink_to(ROOT / "proto")
    run(sys.executable, *protoc, cwd=tmp_path)
    reviewed = 'import pydantic\nmessages = [{"role": "user", "content": "Approve?"}]'
    parts = [*blocks("docs/api.md", "python"), *blocks("docs/openai.md", "python"), reviewed]
    program = readdress("\n".join(parts + blocks("docs/constraints.md", "python")), greedy)
    run(sys.executable, "-c", program, cwd=tmp_path, env=os.environ | {"no_proxy": "*"})


def test_the_guides_check_and_comparison(example, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shutil.copy(PROMPTS, tmp_path / "traffic.jsonl")
    outputs = []
    for arguments in commands("docs/kimi.md", "kdtree"):
        if "--url" not in arguments:
            arguments.append(f"--target={example.address}")
        if "--concurrency" in arguments:  # The CPU is too slow for the guide's load.
            arguments[arguments.index("--concurrency") + 1] = "2"
            arguments += ["--conversations=2", "--max-tokens=8"]
        words = [readdress(word, example) for word in arguments]
        outputs.append(run(BIN / "kdtree", *words, cwd=tmp_path))
    assert "identical" in outputs[0]
    assert "Common prefix" in outputs[-1]
    assert (tmp_path / "comparison.html").exists()


@pytest.mark.parametrize("page", ["README.md", "docs/kimi.md"])
def test_the_launch_line_for_kimi_fits(page, conformance_data, tmp_path):
    configs = {
        "moonshotai--Kimi-K2.6": "configs/Kimi-K2.6/config.json",
        "z-lab--Kimi-K2.6-DFlash": "drafters/kimi-k2.7-code-dflash.json",
    }
    for name, config in configs.items():
        repository = tmp_path / f"models--{name}"
        (repository / "snapshots/abc").mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("abc")
        shutil.copy(conformance_data / config, repository / "snapshots/abc/config.json")
    (arguments,) = (one for one in commands(page, "kdtree-server") if "moonshotai/Kimi-K2.6" in one)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "KDTREE_API_KEY": "key"}
    plan = run(BIN / "kdtree-server", *arguments, "--dry-run", env=environment)
    assert "GPUs: 8 of 95 GiB" in plan
