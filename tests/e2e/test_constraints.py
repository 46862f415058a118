"""Constrained output over gRPC. test_openai.py has it over HTTP."""

import json
from collections import Counter

import grpc
import pytest
from api import LENGTH, STOP, TOOL_CALLS, request
from chats import ASK_WEATHER, GREETING, HELLO
from paths import DRAFT
from schemas import DIGIT, SCHEMAS, SHORT, record


def constrained(schema, seed, prompt="x = ", **fields):
    return request(
        prompt,
        response_format={"json_schema": json.dumps(schema)},
        sampling={"temperature": 1, "seed": seed},
        **{"max_tokens": 40, **fields},
    )


def tool(name, schema, **more):
    return {"name": name, "parameters": json.dumps(schema), **more}


def chat(message, **fields):
    return request(None, chat={"messages": [message], **fields}, max_tokens=128)


def test_a_thousand_sampled_answers_validate(serve, report):
    jsonschema = pytest.importorskip("jsonschema")
    cases = [(name, seed) for seed in range(30) for name in SCHEMAS]
    assert len(cases) >= 1000 and len(SCHEMAS) >= 30
    answers = []
    # Under `auto`, a CPU with this many streams would stop drafting.
    with serve(draft_model=DRAFT, speculation="tree:2") as server:
        for first in range(0, len(cases), 256):
            answers += server.client.generate_together(
                constrained(SCHEMAS[name], seed) for name, seed in cases[first : first + 256]
            )
    whole = Counter()
    for (name, seed), answer in zip(cases, answers, strict=True):
        if answer.finish_reason == LENGTH:
            continue
        validator = jsonschema.Draft202012Validator(
            SCHEMAS[name], format_checker=jsonschema.FormatChecker()
        )
        assert validator.is_valid(json.loads(answer.text)), (name, seed, answer.text)
        whole[name] += 1
    tokens = sum(answer.usage.completion_tokens for answer in answers)
    passes = sum(answer.usage.target_forwards for answer in answers)
    report(f"{whole.total()} of {len(cases)} end and validate; {tokens} tokens in {passes} passes")
    assert len(whole) >= 30 and passes < tokens


@pytest.fixture(scope="module")
def mixed(prompts):
    """Constrained requests with free ones between them, so that they share steps."""
    names = ["any string", "exact length", "enum", "nested", "records", "any of"]
    requests = []
    for seed, name in enumerate(names):
        requests.append(constrained(SCHEMAS[name], seed, max_tokens=32))
        requests.append(request(prompts[seed][:80], max_tokens=16))
    requests.append(chat(ASK_WEATHER, tools=[tool("get_weather", record(city=SHORT))]))
    requests[-1].max_tokens = 40
    return requests


@pytest.fixture(scope="module")
def mixed_alone(off, mixed):
    return [off.generate(each) for each in mixed]


def assert_same_answers(client, mixed, mixed_alone, backend):
    answers = client.generate_together(mixed)
    same = [a.token_ids == b.token_ids for a, b in zip(answers, mixed_alone, strict=True)]
    # Where rounding may differ, a near tie can send an answer another way.
    assert all(same) if backend.exact else sum(same) >= len(same) * 2 / 3
    assert any(answer.usage.target_forwards < len(answer.token_ids) for answer in answers[::2])


@pytest.mark.parametrize("name", ["chain", "tree", "cramped"])
def test_speculation_and_batch_mates_change_no_token(name, servers, mixed, mixed_alone, backend):
    assert_same_answers(servers[name].client, mixed, mixed_alone, backend)


def test_ranks_change_no_token(serve, mixed, mixed_alone, backend):
    layout = {"share_gpu": True} if backend.name == "cuda" else {"process_per_rank": True}
    flags = {"draft_model": DRAFT, "speculation": "tree:7", "tensor_parallel_size": 2}
    with serve(**flags, **layout) as server:
        assert_same_answers(server.client, mixed, mixed_alone, backend)


def test_1_6_json_follows_free_reasoning(tree):
    asked = chat(HELLO)
    asked.response_format.json_schema = json.dumps(record(n=DIGIT))
    answer = tree.generate(asked)
    assert (answer.reasoning, answer.finish_reason) == ("The user greets me.", STOP)
    assert json.loads(answer.text)["n"] in range(10)


def test_arguments_fit_their_schema_by_default(tree):
    weather = tool("get_weather", record(city={"enum": ["Oslo", "Lima"]}))
    answer = tree.generate(chat(ASK_WEATHER, tools=[weather], call_tools=True))
    assert json.loads(answer.tool_calls[0].arguments)["city"] in ("Oslo", "Lima")
    assert answer.finish_reason == TOOL_CALLS


def test_tool_choice(tree):
    tools = [tool("first", record(n=DIGIT)), tool("second", record(n=DIGIT), strict=True)]
    named = tree.generate(chat(HELLO, tools=tools, call_tool="second"))
    assert [call.name for call in named.tool_calls] == ["second"]
    required = tree.generate(chat(HELLO, tools=tools, call_tools=True))
    assert required.tool_calls[0].name in ("first", "second")
    for answer in (named, required):
        assert not answer.text and json.loads(answer.tool_calls[0].arguments)["n"] in range(10)
    assert not tree.generate(chat(ASK_WEATHER, tools=tools, call_tools=False)).tool_calls


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_that_was_demanded(tree):
    schema = record(tags={"type": "array", "uniqueItems": True})
    for field, asked in [
        ("response_format", constrained(schema, 0)),
        (r"tools\[0\].parameters", chat(HELLO, tools=[tool("f", schema, strict=True)])),
    ]:
        with pytest.raises(grpc.RpcError, match=f"{field}: cannot be enforced: uniqueItems"):
            tree.generate(asked)
    assert tree.generate(chat(HELLO, tools=[tool("f", schema)])).token_ids


def test_a_dead_end_fails_only_its_own_request(tree):
    with pytest.raises(grpc.RpcError, match="cannot be continued"):
        tree.generate(constrained({"$ref": "#"}, 0))
    assert tree.generate(chat(HELLO)).text == GREETING
