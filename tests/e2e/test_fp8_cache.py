"""--kv-cache-dtype fp8 rounds the cache, and changes nothing else."""

import json
from statistics import mean

import pytest
from api import request
from paths import DRAFT

# No step has over 256 rows, so no figure depends on how the requests are batched.
SAME_BITS = {"max_num_seqs": 8, "max_num_batched_tokens": 96, "no_enable_prefix_caching": True}


@pytest.fixture(scope="module")
def clients(serve):
    flags = {"draft_model": DRAFT, "speculation": "tree:16", **SAME_BITS}
    with serve(kv_cache_dtype="fp8", **flags) as rounded, serve(**flags) as exact:
        yield rounded.client, exact.client


def plain(text, length):
    return request(text, max_tokens=length, ignore_eos=True, disable_speculation=True)


def next_token_errors(client, exact, texts):
    """Whether each text keeps its likeliest next token, and how far that one's logprob moves."""
    requests = [request(text, max_tokens=1, ignore_eos=True, logprobs=5) for text in texts]
    kept, errors = [], []
    for answers in zip(*(one.generate_together(requests) for one in (client, exact)), strict=True):
        (got,), (want,) = (answer.logprobs for answer in answers)
        kept.append(got.token_id == want.token_id)
        top = {rival.token_id: rival.logprob for rival in got.top}
        errors.append(abs(top[want.token_id] - want.logprob))
    return kept, errors


def describe(kept, errors):
    return (
        f"{sum(kept)} of {len(kept)} next tokens are kept; their log-probabilities move by "
        f"{mean(errors):.2g} on average and {max(errors):.2g} at most"
    )


@pytest.fixture(scope="module")
def texts(clients, prompts, backend):
    """The prompts, each with more and more of its answer. The CPU has time for few."""
    _, exact = clients
    lengths = (0, 48) if backend.exact else range(0, 80, 8)
    answers = exact.generate_together(plain(prompt, max(lengths)) for prompt in prompts)
    starts = [exact.tokenize(prompt) for prompt in prompts]
    return [
        [*start, *answer.token_ids[:length]]
        for length in lengths
        for start, answer in zip(starts, answers, strict=True)
    ]


def test_the_error_on_tiny_kimi_is_small(clients, texts, report):
    kept, errors = next_token_errors(*clients, texts)
    report(f"tiny-kimi in FP8: {describe(kept, errors)}")
    assert mean(kept) >= 0.9
    assert 0 < mean(errors) < 0.1


def test_the_error_on_the_golden_checkpoint_is_small(serve, conformance_data, report):
    golden = conformance_data / "golden/k26-int4"
    texts = [
        case["prompt_ids"] + case["greedy_ids"][:length]
        for case in json.loads((golden / "expected.json").read_text())["cases"]
        for length in range(24)
    ]
    flags = {"model": golden, "skip_tokenizer_init": True, **SAME_BITS}
    with serve(kv_cache_dtype="fp8", **flags) as rounded, serve(**flags) as exact:
        kept, errors = next_token_errors(rounded.client, exact.client, texts)
    report(f"golden checkpoint in FP8: {describe(kept, errors)}")
    assert mean(kept) >= 0.9
    assert 0 < mean(errors) < 0.1


@pytest.fixture(scope="module")
def requests(texts, backend):
    chosen = texts[:16] if backend.exact else texts[:200]
    return [request(text, max_tokens=32, ignore_eos=True) for text in chosen]


@pytest.fixture(scope="module")
def speculated(clients, requests):
    return clients[0].generate_together(requests)


def test_speculation_in_a_busy_batch_changes_no_token(clients, texts, speculated):
    for text, answer in zip(texts[:16], speculated, strict=False):
        assert answer.token_ids == clients[0].generate(plain(text, 32)).token_ids


def tokens_per_pass(answers):
    passes = sum(answer.usage.target_forwards for answer in answers)
    return sum(len(answer.token_ids) for answer in answers) / passes


def test_as_many_drafts_are_accepted(clients, requests, speculated, report):
    """Some texts are easier to draft than others, so only those that FP8 leaves alone count."""
    pairs = zip(speculated, clients[1].generate_together(requests), strict=True)
    same = [(got, want) for got, want in pairs if got.token_ids == want.token_ids]
    assert len(same) >= 4
    got, want = map(tokens_per_pass, zip(*same, strict=True))
    report(f"tokens a pass, over {len(same)} equal answers: {got:.3f} in FP8, {want:.3f} without")
    assert want > 1.5, "too few drafts are right to show anything"
    assert got > 0.97 * want
