"""Speculation and batching change the speed and nothing else."""

import functools
import json
from statistics import mean

import pytest
from api import LENGTH, STOP, join, request
from baseline import gap_at_parting
from paths import DRAFT, PROMPTS


@pytest.fixture(scope="module")
def answers(servers, backend, prompts):
    """Every prompt's greedy answer from one server, alone."""
    requests = [request(p, max_tokens=backend.answer_tokens, ignore_eos=True) for p in prompts]

    @functools.cache
    def from_server(name):
        return [servers[name].client.generate(one) for one in requests]

    return from_server


def tokens_per_pass(answers):
    tokens = sum(answer.usage.completion_tokens for answer in answers)
    return tokens / sum(answer.usage.target_forwards for answer in answers)


def test_tiny_kimi_does_not_repeat_itself(baselines, report):
    def repeated_share(ids):
        grams = [tuple(ids[start : start + 8]) for start in range(len(ids) - 7)]
        return 1 - len(set(grams)) / len(grams)

    share = mean(repeated_share(baseline.token_ids) for baseline in baselines)
    report(f"repeated 8-grams in 96 greedy tokens: {share:.1%}")
    assert share < 0.2


def ids_of(answers, length):
    return [list(answer.token_ids[:length]) for answer in answers]


@pytest.mark.parametrize("name", ["chain", "tree"])
def test_greedy_answers_equal_their_baselines(name, answers, baselines, backend):
    assert ids_of(answers(name), None) == ids_of(baselines, backend.answer_tokens)


@pytest.mark.parametrize(
    ("speculation", "streams"), [("off", 32), ("chain", 28), ("tree:16", 13), ("auto", 12)]
)
def test_a_busy_batch_of_up_to_256_rows_changes_no_token(
    speculation, streams, serve, prompts, baselines, backend
):
    requests = [request(p, max_tokens=backend.answer_tokens, ignore_eos=True) for p in prompts]
    with serve(
        draft_model=DRAFT, speculation=speculation, max_num_seqs=streams, max_num_batched_tokens=32
    ) as server:
        busy = server.client.generate_together(requests)
    assert ids_of(busy, None) == ids_of(baselines, backend.answer_tokens)
    if speculation != "auto":  # Which drafts only where it pays.
        assert (tokens_per_pass(busy) == 1) == (speculation == "off")


def test_32_streams_in_larger_steps_part_only_at_near_ties(
    tree, prompts, baselines, backend, report
):
    """Steps of over 256 rows agree within rounding on the GPU.

    Two tokens can then swap if each is off by the tolerance. So can two experts, which moves
    the logits further; a client cannot see that tie, but it is rare.
    """
    length = backend.answer_tokens
    streams = [tree.stream(request(p, max_tokens=length, ignore_eos=True)) for p in prompts[:32]]
    plain = tree.generate(
        request(prompts[32], max_tokens=length, ignore_eos=True, disable_speculation=True)
    )
    drafted = [join(stream) for stream in streams]
    assert tokens_per_pass(drafted) > 1
    assert tokens_per_pass([plain]) == 1
    assert all(len(answer.token_ids) == length for answer in drafted)

    partings = map(gap_at_parting, [*drafted, plain], baselines)
    gaps = sorted(gap for gap in partings if gap is not None)
    report(f"{len(gaps)} of 33 answers part, at gaps of {[round(gap, 2) for gap in gaps]}")
    if backend.exact:
        assert not gaps
    assert sum(gap > 2 * backend.logprob_tolerance for gap in gaps) <= 2


def test_tree_gives_two_tokens_per_pass_and_beats_the_chain(answers, report):
    chain = tokens_per_pass(answers("chain"))
    tree = tokens_per_pass(answers("tree"))
    report(f"tokens per pass: chain {chain:.2f}, tree:16 {tree:.2f}")
    assert tree >= 2
    assert tree > chain


def test_1_1_the_earlier_of_a_stop_and_the_limit_ends_a_run(tree, off, prompts):
    """Both are swept over an answer that arrives in runs of several tokens."""
    candidates = [request(p, max_tokens=9, ignore_eos=True) for p in prompts[:8]]
    wholes = [tree.generate(candidate) for candidate in candidates]
    best = min(range(8), key=lambda index: wholes[index].usage.target_forwards)
    assert wholes[best].usage.target_forwards <= 5
    ids = list(wholes[best].token_ids)

    for stop_token in set(ids):
        stop_length = ids.index(stop_token) + 1
        for limit in {max(stop_length - 1, 1), stop_length, stop_length + 1}:
            answer = tree.generate(
                request(
                    prompts[best], max_tokens=limit, stop_token_ids=[stop_token], ignore_eos=True
                )
            )
            stopped = stop_length <= limit
            assert list(answer.token_ids) == ids[: min(stop_length, limit)]
            assert answer.finish_reason == (STOP if stopped else LENGTH)
            assert answer.text == tree.detokenize(ids[: stop_length - 1 if stopped else limit])

    text = wholes[best].text
    for length in range(1, len(ids) + 1):
        stop = tree.detokenize(ids[:length])[-2:]
        for limit in {max(length - 1, 1), length + 1}:
            asked = request(prompts[best], max_tokens=limit, stop=[stop], ignore_eos=True)
            answer, baseline = tree.generate(asked), off.generate(asked)
            for field in ("token_ids", "text", "finish_reason"):
                assert getattr(answer, field) == getattr(baseline, field)
            if limit > length:
                assert (answer.text, answer.finish_reason) == (text.partition(stop)[0], STOP)


@pytest.mark.parametrize("room", [1, 2, 7, 8, 9, 20])
def test_1_2_answers_end_exactly_at_the_context_limit(room, cramped, off, prompts, backend):
    context = cramped.info().max_model_len
    assert context == 128
    prompt = off.tokenize("".join(prompts))[: context - room]
    baseline = off.generate(request(prompt, max_tokens=room, ignore_eos=True, logprobs=5))
    answer = cramped.generate(request(prompt, ignore_eos=True))
    backend.assert_equal(answer, baseline, room)
    assert answer.finish_reason == LENGTH


def test_1_5_drafted_tokens_have_the_logprobs_of_plain_decoding(tree, prompts, baselines, backend):
    tolerance = backend.logprob_tolerance
    drafted = [
        tree.generate(request(prompt, max_tokens=20, ignore_eos=True, logprobs=3))
        for prompt in prompts[:3]
    ]
    assert tokens_per_pass(drafted) > 1
    for answer, baseline in zip(drafted, baselines, strict=False):
        assert [entry.token_id for entry in answer.logprobs] == list(answer.token_ids)
        backend.assert_equal(answer, baseline, 20)
        for got, expected in zip(answer.logprobs, baseline.logprobs, strict=False):
            assert [rival.logprob for rival in got.top] == pytest.approx(
                [rival.logprob for rival in expected.top[:3]], abs=tolerance
            )
            assert got.logprob == pytest.approx(expected.logprob, abs=tolerance)
            if got.token_id != expected.token_id:
                break


@pytest.mark.parametrize(
    "sampling", [{"temperature": 1}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9}], ids=str
)
def test_1_7_a_seed_fixes_the_answer(sampling, servers, off, prompts, backend, report):
    requests = [
        request(prompts[0], sampling={**sampling, "seed": seed}, max_tokens=12, ignore_eos=True)
        for seed in range(8)
    ]

    def ids(answers):
        return [tuple(answer.token_ids) for answer in answers]

    expected = ids(map(off.generate, requests))
    assert len(set(expected)) > 1
    assert ids(map(off.generate, requests)) == expected
    for name in ("off", "chain", "tree", "auto"):
        got = ids(servers[name].client.generate_together(requests))
        identical = sum(a == b for a, b in zip(got, expected, strict=True))
        if backend.exact:
            assert got == expected, name
        else:
            # A client cannot see the noise, so it cannot tell a near tie. But rounding moves
            # few draws, where noise tied to the step or the slot would move nearly all.
            report(f"{name}, busy, {sampling}: {identical} of 8 seeded answers identical")
            assert identical >= 5, name


def test_long_answers_are_identical_under_every_kind_of_speculation(serve, backend):
    """These limits keep every step within the rows for which a GPU gives the same bits."""
    if backend.exact:
        pytest.skip("too slow for the CPU, where shorter answers are compared exactly")
    requests = [
        request(
            json.loads(line)["prompt"],
            sampling={"temperature": temperature, "seed": seed},
            max_tokens=256,
            ignore_eos=True,
        )
        for seed, line in enumerate(PROMPTS.read_text().splitlines())
        for temperature in (0, 1)
    ]
    answers = {}
    for kind in ("off", "chain", "tree:16", "auto"):
        limits = {"max_num_seqs": 12, "max_num_batched_tokens": 48}
        with serve(draft_model=DRAFT, speculation=kind, **limits) as server:
            answers[kind] = server.client.generate_together(requests)
        pairs = zip(answers[kind], answers["off"], strict=True)
        assert sum(a.token_ids != b.token_ids for a, b in pairs) == 0, kind
