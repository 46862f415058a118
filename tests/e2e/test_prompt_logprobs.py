"""A prompt's tokens get the scores that they had when they were generated.

No step here has more than 256 rows, past which a GPU's rounding may choose other experts.
"""

import pytest
from api import join, request
from paths import DRAFT


def sample(client, prompts):
    """Short prompts, each with a sampled answer, which takes it over several pages."""
    starts = [client.tokenize(prompt)[:9] for prompt in prompts]
    sampling = {"temperature": 1, "seed": 1}
    answers = client.generate_together(
        request(start, sampling=sampling, max_tokens=90, ignore_eos=True, logprobs=3)
        for start in starts
    )
    return list(zip(starts, answers, strict=True))


def assert_scores(client, texts, backend):
    whole = [start + list(answer.token_ids) for start, answer in texts]
    scored = client.generate_together(
        request(ids, prompt_logprobs=top, max_tokens=28, ignore_eos=True)
        for top, ids in enumerate(whole)
    )
    for top, (start, generated) in enumerate(texts):
        places = scored[top].prompt_logprobs
        assert [place.token_id for place in places] == whole[top][1:]
        for got, expected in zip(places[len(start) - 1 :], generated.logprobs, strict=True):
            assert [got.logprob] + [rival.logprob for rival in got.top] == pytest.approx(
                [expected.logprob] + [rival.logprob for rival in expected.top[:top]],
                abs=backend.logprob_tolerance,
            )
    return scored


def test_in_one_chunk(tree, prompts, backend):
    assert_scores(tree, sample(tree, prompts[:2]), backend)


def test_in_small_chunks_with_the_prompt_in_the_cache(cramped, off, prompts, backend):
    texts = sample(off, prompts[:4])
    start, answer = texts[0]
    plain = request(start + list(answer.token_ids), max_tokens=1)
    cramped.generate(plain)
    assert cramped.generate(plain).usage.cached_tokens >= 64
    scored = assert_scores(cramped, texts, backend)
    assert scored[0].usage.cached_tokens == 0


def test_on_two_ranks_a_few_rows_at_a_time(serve, prompts, backend):
    layout = {"share_gpu": True} if backend.name == "cuda" else {}
    flags = {"draft_model": DRAFT, "speculation": "tree:2", "max_num_seqs": 3}
    with serve(tensor_parallel_size=2, **flags, **layout) as server:
        assert_scores(server.client, sample(server.client, prompts[:2]), backend)


def test_a_stream_has_them_in_its_first_delta(tree):
    asked = request([5, 6, 7], prompt_logprobs=1, max_tokens=20, ignore_eos=True)
    deltas = list(tree.stream(asked))
    assert len(deltas[0].prompt_logprobs) == len(join(deltas).prompt_logprobs) == 2
    assert not tree.generate(request([5], prompt_logprobs=1, max_tokens=1)).prompt_logprobs
