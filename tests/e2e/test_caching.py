"""The prefix cache saves work and changes no answer."""

import pytest
from api import join, request
from paths import DRAFT

PAGE = 32


@pytest.fixture(scope="module")
def cached(serve):
    with serve(draft_model=DRAFT, speculation="tree:7") as server:
        yield server.client


@pytest.fixture(scope="module")
def text(off, prompts):
    """Several hundred tokens of Python."""
    return off.tokenize("".join(prompts))


@pytest.fixture
def ask(off, backend, request):
    """Asks in a cache of the test's own, and checks the answer against its baseline."""
    return Asker(off, backend, salt=request.node.name)


class Asker:
    def __init__(self, off, backend, salt):
        self.off, self.backend, self.salt = off, backend, salt

    def request(self, prompt, length, salt=""):
        return request(
            prompt, max_tokens=length, ignore_eos=True, logprobs=5, cache_salt=self.salt + salt
        )

    def check(self, answer, prompt):
        length = len(answer.token_ids)
        baseline = self.off.generate(self.request(prompt, length))
        assert baseline.usage.cached_tokens == 0
        self.backend.assert_equal(answer, baseline, length)
        if self.backend.exact:
            assert (answer.text, answer.logprobs) == (baseline.text, baseline.logprobs)
        return answer

    def __call__(self, client, prompt, length=8, salt=""):
        return self.check(client.generate(self.request(prompt, length, salt)), prompt)


@pytest.mark.parametrize(
    ("length", "hit"), [(1, 0), (PAGE - 1, 0), (PAGE, 0), (PAGE + 1, PAGE), (3 * PAGE, 2 * PAGE)]
)
def test_3_1_a_repeat_equals_the_baseline(length, hit, cached, ask, text):
    assert [ask(cached, text[:length]).usage.cached_tokens for _ in range(2)] == [0, hit]


def test_3_2_a_hit_keeps_the_drafters_acceptance(cached, ask, text, backend, report):
    prompts = [text[start : start + 5 * PAGE + 1] for start in (0, 150, 300, 450)]
    cold, warm = (
        [cached.generate(ask.request(prompt, 24)).usage for prompt in prompts] for _ in range(2)
    )
    assert {usage.cached_tokens for usage in cold} == {0}
    assert {usage.cached_tokens for usage in warm} == {5 * PAGE}
    cold, warm = ([usage.target_forwards for usage in run] for run in (cold, warm))
    report(f"passes for 24 tokens: cold {cold}, from the cache {warm}")
    assert sum(cold) < 0.75 * 24 * len(prompts), "too few drafts are right to show anything"
    assert warm == cold if backend.exact else sum(warm) <= 1.1 * sum(cold)


def test_3_3_a_sharer_disturbs_no_stream(cached, ask, text, backend):
    prompt = text[: 3 * PAGE + 5]
    alone = cached.generate(ask.request(prompt, 64, salt="alone"))
    stream = cached.stream(ask.request(prompt, 64))
    first = next(stream)
    sharers = [prompt[: 2 * PAGE], prompt[: 2 * PAGE + 1]]
    answers = cached.generate_together(ask.request(sharer, 8) for sharer in sharers)
    shared = join([first, *stream])

    assert [answer.usage.cached_tokens for answer in answers] == [PAGE, 2 * PAGE]
    for answer, asked in zip([shared, *answers], [prompt, *sharers], strict=True):
        ask.check(answer, asked)
    if backend.exact:
        assert shared.usage == alone.usage


def test_3_4_eviction_changes_no_answer(cramped, ask, text):
    prompts = [text[start : start + 3 * PAGE + 1] for start in (0, 100, 200, 300)]
    ask(cramped, prompts[0])
    assert ask(cramped, prompts[0]).usage.cached_tokens == 3 * PAGE
    for prompt in prompts[1:]:
        ask(cramped, prompt)
    assert ask(cramped, prompts[0]).usage.cached_tokens == 0


def test_the_next_turn_finds_the_answer_too(cached, ask, text):
    answer = ask(cached, text[:20], length=50)
    turn = [*text[:20], *answer.token_ids, *text[20:30]]
    assert ask(cached, turn).usage.cached_tokens == 2 * PAGE


def test_salts_keep_tenants_apart(cached, ask, text):
    hits = [ask(cached, text[:40], salt=salt).usage.cached_tokens for salt in "abab"]
    assert hits == [0, 0, PAGE, PAGE]


@pytest.mark.parametrize(("ranks", "dtype"), [(1, "auto"), (2, "auto"), (2, "fp8")])
def test_a_conversation_comes_back_from_the_host(ranks, dtype, serve, backend, ask, text):
    """More pages than move in one batch. With two ranks, each process keeps half of each."""
    layout = {"share_gpu": True} if backend.name == "cuda" else {"process_per_rank": True}
    context = 19 * PAGE
    with serve(
        draft_model=DRAFT,
        speculation="tree:7",
        max_model_len=context,
        kv_cache_tokens=context,
        kv_cache_dtype=dtype,
        kv_offloading_size=0.125,
        max_num_seqs=2,
        tensor_parallel_size=ranks,
        **(layout if ranks > 1 else {}),
    ) as server:
        asked = ask.request(text[: 17 * PAGE + 1], 16)
        cold = server.client.generate(asked)
        on_device = server.client.generate(asked)
        server.client.generate(ask.request(text[1:context], 1))  # Overwrites every page.
        from_host = server.client.generate(asked)

    assert (cold.usage.cached_tokens, on_device.usage.cached_tokens) == (0, 17 * PAGE)
    assert on_device.usage.target_forwards < 16, "no draft was right"
    # The same pages go through the same steps, so these agree to the bit on any back end.
    assert from_host == on_device
    backend.assert_equal(from_host, cold, 16)
