"""The HTTP API, through OpenAI's own package."""

import json
import signal
from typing import Literal

import pytest
from api import request
from chats import ASK_WEATHER, GREETING, HELLO, WEATHER

openai = pytest.importorskip("openai")

# The package deprecates /v1/completions, which evaluation tools still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def connect(server):
    return openai.OpenAI(
        base_url=f"http://{server.http_address}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def post(client, path, **body):
    return client.post(str(client.base_url.join(path)), body=body, cast_to=object)


@pytest.fixture(scope="module")
def client(servers):
    with connect(servers["tree"]) as connected:
        yield connected


def test_lists_the_model(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 512)]


def test_a_streamed_tool_call_round_trip(client):
    def ask(messages):
        arguments = {"model": "tiny", "messages": messages, "tools": [WEATHER], "temperature": 0}
        chunks = client.chat.completions.create(
            **arguments, stream=True, stream_options={"include_usage": True}
        )
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        streamed = state.get_final_completion()
        whole = client.chat.completions.create(**arguments)
        assert streamed.usage.total_tokens == whole.usage.total_tokens
        assert streamed.choices[0].message.reasoning == whole.choices[0].message.reasoning
        return streamed.choices[0]

    first = ask([ASK_WEATHER])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.id) == ("tool_calls", "functions.get_weather:0")
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    assert "get_weather" in first.message.reasoning_content

    for call_id in (call.id, "call_from_another_server"):
        call.id = call_id
        result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
        second = ask([ASK_WEATHER, first.message.model_dump(), result])
        assert second.message.content == "The weather in Paris: sunny"
        assert second.finish_reason == "stop"


def test_the_package_joins_a_stream_of_several_choices(client):
    with client.chat.completions.stream(
        model="tiny", messages=[HELLO], n=3, logprobs=True, temperature=0
    ) as stream:
        streamed = stream.get_final_completion().choices
    (whole,) = client.chat.completions.create(
        model="tiny", messages=[HELLO], logprobs=True, temperature=0
    ).choices
    assert [choice.index for choice in streamed] == [0, 1, 2]
    for choice in streamed:
        assert len(choice.logprobs.content) == len(whole.logprobs.content)


def test_tool_choice_none_keeps_the_prompt_and_gets_words(client):
    arguments = {"model": "tiny", "messages": [ASK_WEATHER], "tools": [WEATHER], "temperature": 0}
    auto, none = (
        client.chat.completions.create(**arguments, max_tokens=64, tool_choice=choice)
        for choice in ("auto", "none")
    )
    assert auto.choices[0].message.tool_calls
    assert none.choices[0].message.content and not none.choices[0].message.tool_calls
    assert none.usage.prompt_tokens == auto.usage.prompt_tokens


def test_parse_gets_the_fields_of_a_model_in_their_order(client):
    pydantic = pytest.importorskip("pydantic")

    class Verdict(pydantic.BaseModel):
        why: Literal["a", "b"]
        good: bool

    (choice,) = client.chat.completions.parse(
        model="tiny", messages=[HELLO], response_format=Verdict, temperature=0
    ).choices
    assert isinstance(choice.message.parsed, Verdict)
    assert list(json.loads(choice.message.content)) == ["why", "good"]


def test_a_named_tool_is_called(client):
    (choice,) = client.chat.completions.create(
        model="tiny",
        messages=[HELLO],
        tools=[WEATHER],
        tool_choice={"type": "function", "function": {"name": "get_weather"}},
        temperature=0,
    ).choices
    (call,) = choice.message.tool_calls
    assert list(json.loads(call.function.arguments)) == ["city"]


def test_echo_scores_the_prompt(client, tree, backend):
    text = "def é(x):"
    same = tree.generate(request(text, max_tokens=1, logprobs=1, prompt_logprobs=1))
    (choice,) = client.completions.create(
        model="tiny", prompt=text, max_tokens=1, temperature=0, logprobs=1, echo=True
    ).choices
    assert choice.text == text + same.text
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(
        [place.logprob for place in [*same.prompt_logprobs, *same.logprobs]],
        abs=backend.logprob_tolerance,
    )
    assert choice.logprobs.text_offset[-1] == len(text)


def test_chat_logprobs_spell_the_reply(client):
    (choice,) = client.chat.completions.create(
        model="tiny",
        messages=[HELLO],
        temperature=0,
        logprobs=True,
        top_logprobs=2,
        extra_body={"chat_template_kwargs": {"thinking": False}},
    ).choices
    places = choice.logprobs.content
    assert choice.message.content == GREETING
    assert b"".join(bytes(place.bytes) for place in places).decode() == GREETING + "<|im_end|>"
    for place in places:
        assert place.logprob == place.top_logprobs[0].logprob > place.top_logprobs[1].logprob


def test_completions_equal_those_over_grpc(client, tree, prompts, backend):
    expected = [tree.generate(request(text, max_tokens=12, logprobs=0)) for text in prompts[:2]]
    for prompt in (prompts[:2], [tree.tokenize(text) for text in prompts[:2]]):
        answer = client.completions.create(
            model="tiny", prompt=prompt, max_tokens=12, temperature=0, logprobs=1
        )
        for choice, same in zip(answer.choices, expected, strict=True):
            assert choice.text == same.text == "".join(choice.logprobs.tokens)
            assert choice.logprobs.token_logprobs == pytest.approx(
                [entry.logprob for entry in same.logprobs], abs=backend.logprob_tolerance
            )


def test_n_choices_differ_and_a_seed_repeats_them(client, prompts):
    arguments = {"model": "tiny", "prompt": prompts[0], "n": 3, "seed": 7, "temperature": 1}
    whole = [choice.text for choice in client.completions.create(**arguments).choices]
    assert len(set(whole)) == 3
    streamed = [""] * 3
    for chunk in client.completions.create(**arguments, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == whole


def test_tokenize_and_detokenize(client, tree):
    tokens = tree.tokenize("def f():")
    assert post(client, "/tokenize", prompt="def f():", add_special_tokens=False) == {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": 512,
    }
    tokens = post(client, "/tokenize", messages=[HELLO], add_generation_prompt=False)["tokens"]
    rendered = post(client, "/detokenize", tokens=tokens)
    assert rendered == {"prompt": "<|im_user|>user<|im_middle|>Hello<|im_end|>"}
    info = client.get(str(client.base_url.join("/tokenizer_info")), cast_to=object)
    assert info == {"eos_token": "[EOS]"}


def test_the_templates_cases_give_their_ids(serve, conformance_data, real_vocabulary):
    cases = json.loads((conformance_data / "chat-templates/cases.json").read_text())
    assert cases
    for template in {case["template"] for case in cases}:
        jinja = (conformance_data / "chat-templates" / template).read_bytes()
        (real_vocabulary / "chat_template.jinja").write_bytes(jinja)
        with serve(model=real_vocabulary, load_format="dummy", device="cpu") as server:
            for case in (case for case in cases if case["template"] == template):
                tokens = post(connect(server), "/tokenize", **case["request"])["tokens"]
                assert tokens == case["ids"], case["name"]


def test_errors_become_the_packages_exceptions(client):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=[HELLO])
    with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
        client.chat.completions.create(model="tiny", messages=[HELLO] * 200, stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")


def test_4_8_draining_finishes_one_stream_and_cuts_off_another(serve):
    flags = {"max_num_seqs": 1, "max_model_len": 4096, "shutdown_timeout": 3600}
    with serve(served_model_name="tiny", **flags) as server:

        def stream(**more):
            return connect(server).completions.create(
                model="tiny", prompt="import", stream=True, extra_body={"ignore_eos": True}, **more
            )

        short = stream(max_tokens=64)
        next(short)
        endless = stream(max_tokens=4000, n=100)
        server.process.terminate()
        server.wait_for_log("draining")
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            stream()
        assert list(short)[-1].choices[0].finish_reason == "length"

        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.wait_for_exit() == 0
