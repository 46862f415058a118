"""--decode-context-parallel-size deals the latent cache out, and changes no answer."""

import pytest
from api import request
from paths import DRAFT
from web import when_clean

PAGE = 32
CONTEXT = 12 * PAGE
LENGTH = 12


@pytest.fixture
def start(serve, backend):
    """Starts a server that speculates, with room for one full context and a host tier."""
    layout = {"share_gpu": True} if backend.name == "cuda" else {}
    defaults = {
        "draft_model": DRAFT,
        "speculation": "tree:7",
        "max_model_len": CONTEXT,
        "kv_cache_tokens": CONTEXT,
        "kv_offloading_size": 0.125,
        "max_num_seqs": 2,
        "max_num_batched_tokens": 320,
    }

    def server(ranks, **flags):
        if ranks > 1:
            flags |= {
                "tensor_parallel_size": ranks,
                "decode_context_parallel_size": ranks,
                **layout,
            }
        return serve(**{**defaults, **flags})

    return server


def ask(prompt, length=LENGTH):
    return request(prompt, max_tokens=length, ignore_eos=True, logprobs=5)


def converse(client, prompts):
    """A long prompt cold, found on the device and found on the host; then one of a token."""
    text = client.tokenize("".join(prompts))
    long = ask(text[: 9 * PAGE + 5])
    cold, on_device = client.generate(long), client.generate(long)
    client.generate(ask(text[1:CONTEXT], 1))  # Overwrites every page.
    return [cold, on_device, client.generate(long), client.generate(ask(text[:1]))]


@pytest.mark.parametrize(
    ("ranks", "dtype", "all_reduce"),
    [(2, "auto", "default"), (2, "fp8", "nccl"), (8, "auto", "default"), (8, "fp8", "default")],
)
def test_3_2_tokens_and_acceptance_are_those_of_the_whole_cache(
    ranks, dtype, all_reduce, start, prompts, backend, report
):
    flags = {"kv_cache_dtype": dtype}
    if all_reduce == "nccl":
        flags["disable_custom_all_reduce" if backend.name == "cuda" else "process_per_rank"] = True
    with start(ranks, **flags) as dealt, start(1, kv_cache_dtype=dtype) as whole:
        baselines, answers = (converse(server.client, prompts) for server in (whole, dealt))

    assert [answer.usage.cached_tokens for answer in answers] == [0, 9 * PAGE, 9 * PAGE, 0]
    assert answers[2] == answers[1], "pages came back from the host with other bits"
    for answer, baseline in zip(answers, baselines, strict=True):
        backend.assert_equal(answer, baseline, LENGTH)
    got, want = ([a.usage.target_forwards for a in run] for run in (answers, baselines))
    report(f"passes for {LENGTH} tokens: {got} dealt over {ranks} ranks, {want} whole")
    assert sum(want) < 0.8 * LENGTH * len(want), "too few drafts are right to show anything"
    assert got == want if backend.exact else sum(got) <= 1.1 * sum(want)


def test_3_4_preemption_changes_no_answer(start, prompts, backend):
    """Two of these fit at first, but not to their ends."""
    cramped = {"max_model_len": 4 * PAGE, "kv_cache_tokens": 4 * PAGE, "kv_offloading_size": 0}
    with start(2, **cramped) as dealt, start(1) as whole:
        requests = [ask(whole.client.tokenize(p)[:8], 2 * PAGE) for p in prompts[:3]]
        answers = dealt.client.generate_together(requests)
        for answer, asked in zip(answers, requests, strict=True):
            backend.assert_equal(answer, whole.client.generate(asked), 2 * PAGE)
        assert when_clean(dealt.http_address)("vllm:num_preemptions_total") > 0


def test_a_size_between_one_and_the_ranks_is_refused(serve):
    with serve(device="cpu", tensor_parallel_size=4, decode_context_parallel_size=2) as server:
        assert server.wait_for_exit() == 2
        assert "--decode-context-parallel-size must be the same or 1, not 2" in server.log
