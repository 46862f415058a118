"""A tokenizer.json of DeepSeek's kind, against the library that defines the format."""

import json
import random
import shutil

import pytest
from api import request
from paths import TARGET

tokenizers = pytest.importorskip("tokenizers")

BEGIN, END, USER = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>"
PATTERNS = [
    r"\p{N}{1,3}",
    r"[一-龥぀-ゟ゠-ヿ]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
]
PIECES = [
    *"ab \t\r\n\x00\x7f\x85\xa0\xad\u180e\u0301\u2028.,'_09½é日本語のテスト한😀",
    *["  ", "the", " return", "12345", BEGIN, END, USER, USER[:4]],
]


@pytest.fixture
def folder(tmp_path, prompts):
    splits = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splits.Sequence(
        [
            *(splits.Split(tokenizers.Regex(pattern), "isolated") for pattern in PATTERNS),
            splits.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1200, special_tokens=[BEGIN, END], initial_alphabet=splits.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator([*prompts, *jumbles(seed=1)], trainer)
    tokenizer.add_tokens([USER])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"add_bos_token": True, "bos_token": {"content": BEGIN}, "eos_token": END}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    shutil.copy(TARGET / "config.json", tmp_path)
    return tmp_path


def jumbles(seed):
    draw = random.Random(seed)
    return ["".join(draw.choices(PIECES, k=40)) for _ in range(200)]


def edit(folder, change):
    path = folder / "tokenizer.json"
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def write_merges_as_text(content):
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]


def drop_every_third_merge(content):
    """Leaves tokens that are in the vocabulary, but that no text may become."""
    del content["model"]["merges"][::3]


@pytest.mark.parametrize("change", [write_merges_as_text, drop_every_third_merge])
def test_ids_are_those_of_the_library(change, folder, serve, prompts):
    edit(folder, change)
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with serve(model=folder, load_format="dummy", device="cpu") as server:
        for text in [*prompts, *jumbles(seed=2), " " * 30_001 + "ab" * 20_000]:
            ids = library.encode(text).ids
            assert server.client.tokenize(text) == [library.token_to_id(BEGIN), *ids]
            assert server.client.detokenize(ids) == text
        answer = server.client.generate(request("def", max_tokens=2, ignore_eos=True))
        assert answer.usage.prompt_tokens == 1 + len(library.encode("def").ids)


def first_step(content):
    return content["pre_tokenizer"]["pretokenizers"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["model"].update(type="Unigram"), 'model.type is "Unigram"'),
        (lambda c: c.update(normalizer={"type": "NFC"}), 'normalizer.type is "NFC"'),
        (lambda c: first_step(c).update(behavior="Removed"), '[0].behavior is "Removed"'),
        (lambda c: first_step(c).update(pattern={"Regex": "("}), "not a regular expression"),
        (lambda c: c["added_tokens"][1].update(lstrip=True), "added_tokens[1].lstrip is true"),
        (lambda c: c["model"]["merges"].reverse(), "merge 1 makes no token"),
        (lambda c: c["model"]["merges"].append(7), "7 is not two tokens"),
        (lambda c: c["model"]["vocab"].update(a=10**6), "model.vocab.a is 1000000"),
    ],
)
def test_what_would_give_other_ids_is_refused_by_name(change, message, folder, serve):
    edit(folder, change)
    with serve(model=folder, load_format="dummy", device="cpu") as server:
        assert server.wait_for_exit() == 2
        assert message in server.log
