"""A server never serves from a bad load."""

import json
import re
import shutil
import struct

import pytest
from api import request
from paths import DRAFT, TARGET


@pytest.fixture
def target(tmp_path):
    return shutil.copytree(TARGET, tmp_path / "target")


@pytest.fixture
def draft(tmp_path):
    return shutil.copytree(DRAFT, tmp_path / "draft")


@pytest.fixture
def failure(serve):
    """The error that a start ends with. Files are checked alike for every back end."""

    def start(status=2, **flags):
        with serve(device="cpu", **flags) as server:
            assert server.wait_for_exit() == status
            assert "ready on" not in server.log
            return server.log.splitlines()[-1]

    return start


def last_shard(folder):
    return max(folder.glob("*.safetensors"))


def edit_json(path, edit):
    settings = json.loads(path.read_text())
    edit(settings)
    path.write_text(json.dumps(settings))


def edit_tensor(folder, suffix, edit):
    """Calls `edit(header, name)` for a tensor whose name ends in `suffix`, and returns the name."""
    for shard in sorted(folder.glob("*.safetensors")):
        content = shard.read_bytes()
        data_start = 8 + struct.unpack_from("<Q", content)[0]
        header = json.loads(content[8:data_start])
        for name in header:
            if name.endswith(suffix):
                edit(header, name)
                text = json.dumps(header).encode()
                text += b" " * (-len(text) % 8)
                shard.write_bytes(struct.pack("<Q", len(text)) + text + content[data_start:])
                return name
    raise AssertionError(f"no tensor ends in {suffix}")


def rename(header, name):
    header["renamed"] = header.pop(name)


def transpose(header, name):
    header[name]["shape"].reverse()


def test_a_missing_shard(target, failure):
    shard = last_shard(target)
    shard.unlink()
    assert shard.name in failure(model=target)


@pytest.mark.parametrize("keep", [lambda size: size - 1, lambda size: size // 2], ids=["1", "half"])
def test_5_4_a_short_shard(keep, target, failure):
    shard = last_shard(target)
    shard.write_bytes(shard.read_bytes()[: keep(shard.stat().st_size)])
    assert shard.name in failure(model=target)


@pytest.mark.parametrize("edit", [rename, transpose])
def test_a_missing_or_misshapen_tensor(edit, target, failure):
    name = edit_tensor(target, "experts.3.down_proj.weight_packed", edit)
    assert name in failure(model=target)


@pytest.mark.parametrize("edit", [rename, transpose])
def test_a_missing_or_misshapen_drafter_tensor(edit, draft, failure):
    name = edit_tensor(draft, "fc.weight", edit)
    assert name in failure(draft_model=draft)


@pytest.mark.parametrize(
    ("key", "edit"),
    [
        ("target_layer_ids", lambda config: config["dflash_config"].pop("target_layer_ids")),
        (
            "target_layer_ids",
            lambda config: config["dflash_config"].update(target_layer_ids=[0, 9]),
        ),
        ("hidden_size", lambda config: config.update(hidden_size=512)),
        ("vocab_size", lambda config: config.update(vocab_size=4096)),
    ],
    ids=["no_layers", "absent_layer", "hidden_size", "vocab_size"],
)
def test_5_5_a_drafter_for_another_model(key, edit, draft, failure):
    edit_json(draft / "config.json", edit)
    assert key in failure(draft_model=draft)


def test_a_missing_tokenizer(target, failure):
    (target / "tiktoken.model").unlink()
    assert "tiktoken.model" in failure(model=target)


def test_speculation_without_a_drafter(failure):
    assert "--draft-model" in failure(speculation="chain")


def test_a_context_longer_than_the_models(failure):
    assert "--max-model-len" in failure(max_model_len=8192)


def test_4_7_a_pool_smaller_than_the_context(failure):
    assert "--kv-cache-tokens" in failure(max_model_len=512, kv_cache_tokens=256)


def test_5_7_a_port_in_use_is_found_before_loading(servers, target, failure):
    last_shard(target).unlink()
    first = servers["off"]
    for flag, address in {"grpc_port": first.address, "http_port": first.http_address}.items():
        error = failure(status=1, model=target, **{flag: address.rpartition(":")[2]})
        assert f"cannot listen on {address}" in error
        assert flag.replace("_", "-") in error


def test_dummy_weights_need_only_the_configs(serve, tmp_path):
    for source in (TARGET, DRAFT):
        (tmp_path / source.name).mkdir()
        shutil.copy(source / "config.json", tmp_path / source.name)
    with serve(
        model=tmp_path / "target",
        draft_model=tmp_path / "draft",
        load_format="dummy",
        skip_tokenizer_init=True,
    ) as server:
        asked = request([1, 2, 3], max_tokens=8, ignore_eos=True, logprobs=0)
        answer = server.client.generate(asked)
    assert len(answer.logprobs) == 8
    assert all(-100 < entry.logprob <= 0 for entry in answer.logprobs)


def test_5_6_weights_that_fit_but_not_the_largest_step(serve, tmp_path):
    """The logits of 4,096 rows would take 128 GiB, and the weights take 4."""
    shutil.copy(TARGET / "config.json", tmp_path)
    edit_json(
        tmp_path / "config.json",
        lambda config: config["text_config"].update(vocab_size=1 << 23, hidden_size=128),
    )
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 4096}
    with serve(model=tmp_path, **flags) as server:
        assert server.wait_for_exit() == 1
    assert re.search(
        r"\d+ bytes are needed and \d+ available .* lower .*--max-num-seqs", server.log
    )
    assert "random weights" not in server.log
