"""Models named as on Hugging Face are served from a cache laid out as its tools do."""

import hashlib

import pytest
from api import request
from paths import DRAFT, TARGET

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def add_to_cache(cache, name, folder):
    repository = cache / f"models--{name.replace('/', '--')}"
    snapshot = repository / "snapshots" / COMMIT
    for part in (snapshot, repository / "blobs", repository / "refs"):
        part.mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    for file in folder.iterdir():
        content = file.read_bytes()
        blob = f"blobs/{hashlib.sha256(content).hexdigest()}"
        (repository / blob).write_bytes(content)
        (snapshot / file.name).symlink_to(f"../../{blob}")
    return snapshot


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_every_rank_finds_the_names_and_answers_as_from_the_folders(cache, serve, prompts):
    add_to_cache(cache, "example/tiny-kimi", TARGET)
    add_to_cache(cache, "example/tiny-kimi-DFlash", DRAFT)
    flags = {
        "device": "cpu",
        "tensor_parallel_size": 2,
        "process_per_rank": True,
        "speculation": "chain",
    }
    asked = request(prompts[0], max_tokens=16, ignore_eos=True)
    with (
        serve(model="example/tiny-kimi", draft_model="example/tiny-kimi-DFlash", **flags) as named,
        serve(draft_model=DRAFT, **flags) as plain,
    ):
        assert named.client.info().name == "example/tiny-kimi"
        assert "started rank 1 as process" in named.log
        tokens = named.client.generate(asked).token_ids
        assert len(tokens) == 16
        assert tokens == plain.client.generate(asked).token_ids


@pytest.mark.parametrize("flag", ["model", "draft_model"])
def test_an_absent_name_gets_the_download_command(flag, cache, serve):
    with serve(**{flag: "example/absent"}) as server:
        assert server.wait_for_exit() == 2
        assert server.log.startswith(f"--{flag.replace('_', '-')}: ")
        assert "  hf download example/absent" in server.log.splitlines()
    assert not any(cache.iterdir())


def test_a_snapshot_without_weights_serves_only_a_dry_run(cache, serve):
    for file in add_to_cache(cache, "example/tiny-kimi", TARGET).glob("model*"):
        file.unlink()
    with serve(model="example/tiny-kimi") as server:
        assert server.wait_for_exit() == 2
        assert "has no weights" in server.log
        assert "  hf download example/tiny-kimi" in server.log.splitlines()
    with serve(model="example/tiny-kimi", device="auto", dry_run=True) as server:
        assert server.wait_for_exit() == 0
    with serve(model="example/absent", device="auto", dry_run=True) as server:
        assert server.wait_for_exit() == 2
        assert "  hf download example/absent config.json" in server.log.splitlines()


def test_a_shard_whose_blob_is_missing_is_named(cache, serve):
    shard = max(add_to_cache(cache, "example/tiny-kimi", TARGET).glob("*.safetensors"))
    shard.resolve().unlink()
    with serve(model="example/tiny-kimi", device="cpu") as server:
        assert server.wait_for_exit() == 2
        assert shard.name in server.log.splitlines()[-1]
