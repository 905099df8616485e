"""A real server, through the real `openai` client."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

import xihe
from tests.serving.scripted import ScriptedModel, eventually
from tests.support import CHATS, random_model, save_model
from xihe.data.chatml import answer_text

HELLO = [{"role": "user", "content": "Say hello."}]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def ask(server, text="Say hello.", model="xihe", **settings):
    return server.client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **settings)


def content(completion):
    return completion.choices[0].message.content


def test_roles_and_adapters_are_models(server, tuned):
    listed = {model.id: model for model in server.client.models.list()}
    assert list(listed) == ["xihe", *(f"{tuned.name}-{role}" for role in ("Base", "Instruct", "Prompt-Default"))]
    assert listed["xihe"].root == ask(server).model == tuned.label
    assert server.client.models.retrieve(f"{tuned.name}-Base").chat is False
    with pytest.raises(openai.NotFoundError, match=tuned.label):
        ask(server, model="other")


def test_32_requests_at_once_each_get_their_own_answer(server):
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda pair: content(ask(server, pair[0])), CHATS * 4))
    assert answers == [answer for _, answer in CHATS * 4]


def test_a_stream_adds_up_to_the_whole_answer_with_the_same_usage(server, tokenizer):
    whole = ask(server, "写一个难字")
    *chunks, last = ask(server, "写一个难字", stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content] == list("龘🙂好")
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "stop"]
    assert (content(whole), whole.usage) == ("龘🙂好", last.usage)
    assert whole.usage.completion_tokens == len(tokenizer.encode("龘🙂好")) + 1


@pytest.mark.parametrize(
    ("settings", "expected", "finish"), [({"stop": "o, th"}, "One, tw", "stop"), ({"max_tokens": 1}, None, "length")]
)
def test_an_answer_ends_where_it_is_told_to(server, tokenizer, settings, expected, finish):
    expected = expected or tokenizer.decode(tokenizer.encode("One")[:1])
    whole = ask(server, "Count to three.", **settings).choices[0]
    chunks = [chunk.choices[0] for chunk in ask(server, "Count to three.", stream=True, **settings)]
    assert (whole.message.content, whole.finish_reason) == (expected, finish)
    assert ("".join(chunk.delta.content or "" for chunk in chunks), chunks[-1].finish_reason) == (expected, finish)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
@pytest.mark.parametrize("choice", [{"role": "Base"}, {"role": "Instruct"}, {"peft_method": "prompt"}])
def test_a_sampled_answer_equals_that_of_chat_py(server, folder, choice):
    model, settings = xihe.load(folder, device="cpu", **choice), {"temperature": 2, "seed": 7, "top_p": 0.95}
    chat = model.conversation(max_new_tokens=12, top_k=900, repetition_penalty=1.3, **settings)
    settings |= {"model": model.name, "max_tokens": 12, "extra_body": {"top_k": 900, "repetition_penalty": 1.3}}
    assert content(ask(server, "从前", **settings)) == chat.chat("从前") != ""

    model.is_chat, chat.history, create = False, [], server.client.completions.create
    streamed = "".join(chunk.choices[0].text for chunk in create(prompt=["从前"], stream=True, **settings))
    assert create(prompt="从前", **settings).choices[0].text == streamed == chat.chat("从前")


def test_an_answer_is_cut_where_the_context_ends_and_a_longer_prompt_is_refused(start):
    server = start(load=ScriptedModel().load, max_seq_len=24)
    reply = ask(server, max_tokens=10**30)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (24, "length")
    with pytest.raises(openai.BadRequestError, match="context holds 24") as refusal:
        ask(server, "9" * 24, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_a_tool_is_called_and_its_result_read(start):
    said = answer_text("", "", [{"name": "weather", "arguments": {"city": "北京"}}])
    scripted = ScriptedModel(said)
    chat = start(load=scripted.load, max_seq_len=512).client.chat.completions
    with chat.stream(model="xihe", messages=HELLO, tools=[TOOL]) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, chat.create(model="xihe", messages=HELLO, tools=[TOOL])):
        (choice,) = reply.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "北京"})
    assert json.dumps(TOOL) in scripted.prompts[-1]

    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "晴"}]
    assert content(chat.create(model="xihe", messages=messages, tools=[TOOL], tool_choice="none")) == said
    assert f"{said}<|im_end|>\n<|im_start|>user\n<tool_response>\n晴\n" in scripted.prompts[-1]
    assert "<tools>" not in scripted.prompts[-1]


@pytest.mark.parametrize(
    "fault",
    [
        {"n": 129},
        {"best_of": 2},
        {"echo": True},
        {"top_logprobs": 2},
        {"top_logprobs": 21},
        {"max_tokens": 0},
        {"frequency_penalty": 2.5},
        {"reasoning_effort": "low"},
        *({"logit_bias": bias} for bias in ({"6400": 1}, {"-1": 1}, {"a": 1}, {"5": 101})),
        {"chat_template_kwargs": {"messages": []}},
        {"chat_template_kwargs": {"eos_token": "."}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_object", "schema": {}}},
        {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}},
        {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        {"tool_choice": {"type": "allowed_tools"}},
        {"min_p": 0.1},
        {"tool_choice": "required"},
        {"tools": [{"type": "function", "function": {"name": "f", "strict": True, "parameters": {"type": "array"}}}]},
        {"tools": [{"type": "web_search"}]},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"max_tokens": "9"},
        {"stop": [1]},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fault):
    response = requests.post(f"{server.url}/v1/chat/completions", data=json.dumps({"messages": HELLO} | fault))
    assert (response.status_code, [response.json()["error"]["param"]]) == (400, list(fault))


def test_parameters_that_ask_for_nothing_are_accepted(server):
    harmless = {"n": 1, "frequency_penalty": 0.0, "logprobs": False, "user": "me", "stop": None, "tools": []}
    harmless |= {"store": True, "metadata": {"a": "b"}, "parallel_tool_calls": False, "logit_bias": {}}
    harmless |= {"prediction": {"type": "content", "content": "Hi"}, "response_format": {"type": "text"}}
    assert content(ask(server, top_p=0, temperature=2, seed=-1, **harmless)) == "Hello there!"


def test_a_model_without_turns_refuses_a_conversation(server, tuned):
    with pytest.raises(openai.BadRequestError, match="continues text"):
        ask(server, model=f"{tuned.name}-Base", tools=[TOOL])


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"[" * 5000, 400),
        ("/v1/completions", rb'{"prompt": "\ud800"}', 400),
        *(
            ("/v1/completions", json.dumps({"prompt": prompt, "n": 2}).encode(), 400)
            for prompt in ([], [[]], [6400], [[5], [-1]], [True], [1.0], ["a", 5], 5, ["a"] * 129)
        ),
        ("/v1/completions", b'{"prompt": "a", "logprobs": 21}', 400),
        ("/v1/completions", b'{"prompt": "a", "suffix": "b"}', 400),
        ("/v1/completions", iter([b" " * 600_000] * 2), 413),
        ("/v1/completions", None, 405),
        *((path, None, 404) for path in ("/docs", "/redoc", "/openapi.json")),
    ],
    ids=lambda value: str(value)[:24] if isinstance(value, bytes | str | int) else "",
)
def test_every_error_has_openais_shape(server, path, body, status):
    response = requests.request("POST" if body else "GET", server.url + path, data=body)
    assert (response.status_code, set(response.json()["error"])) == (status, {"message", "type", "param", "code"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work_and_frees_its_place(start, stream):
    scripted = ScriptedModel()
    server = start(load=scripted.load, max_seq_len=32768, max_new_tokens=30000, max_batch=1, max_queue=0)
    body = json.dumps({"prompt": ["go on", "and on"], "n": 2, "stream": stream})
    with socket.create_connection(server.listener.getsockname()) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert eventually(lambda: scripted.passes > 2)
        with pytest.raises(openai.RateLimitError):
            ask(server, stream=stream)
    short = {"prompt": "go on", "max_tokens": 1}
    assert eventually(lambda: requests.post(f"{server.url}/v1/completions", json=short).ok)


def test_a_stop_string_ends_the_work_too(start):
    server = start(load=ScriptedModel().load, max_seq_len=32768, max_new_tokens=30000, max_batch=1, max_queue=0)
    for stream in (False, True, False):  # each needs the only place
        assert requests.post(
            f"{server.url}/v1/completions", json={"prompt": "go on", "stop": "aa", "stream": stream}
        ).ok


@pytest.mark.parametrize("cause", ["failed", "stopping"])
def test_a_stream_that_breaks_off_says_why(start, cause):
    scripted = ScriptedModel()
    server = start(load=scripted.load, max_seq_len=32768)
    stream = ask(server, stream=True, max_tokens=30000)
    scripted.failure, server.should_exit = (RuntimeError(), False) if cause == "failed" else (None, True)
    with pytest.raises(openai.APIError, match=cause):
        list(stream)


def test_weights_trained_while_serving_are_used_at_once(start, tmp_path):
    first, second = (random_model(seed, vocab_size=6400) for seed in (0, 1))
    save_model(first, tmp_path)
    server = start(tmp_path, max_new_tokens=8)
    before = content(ask(server))
    saved = save_model(second, tmp_path)
    chat = xihe.Model("", second, saved.tokenizer(), 128, True).conversation(temperature=0, max_new_tokens=8)
    assert before != content(ask(server)) == chat.chat("Say hello.")
    save_model(first, tmp_path, chat=False)
    assert ask(server, model="Random-Base").usage.completion_tokens == 8


def test_a_damaged_role_or_a_stranded_adapter_is_an_error_for_its_own_requests(start, folder, tuned, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "out")
    server, adapter, base = start(copy), f"{tuned.name}-Prompt-Default", copy / f"{tuned.name}-Base.pth"
    ask(server, model=adapter, max_tokens=1)
    base.replace(copy / tuned.weights_path.name)
    base.write_bytes(b"not weights")
    for model, reason in ((adapter, "no longer holds"), (base.stem, "damaged")):
        with pytest.raises(openai.InternalServerError, match=reason):
            ask(server, model=model, stream=True)
    assert ask(server, max_tokens=2).usage.completion_tokens == 2


def test_the_default_may_be_an_adapter_from_elsewhere(start, folder, tmp_path):
    path = shutil.copy(next(folder.glob("prompt/*.pth")), tmp_path / "Mine.pth")
    assert ask(start(adapter_path=path), max_tokens=1).model == "Mine"
