"""Answers that are promised to parse, from models that have never seen JSON."""

import json

import jsonschema
import openai
import pydantic
import pytest

from tests.serving.client import HELLO, message, post, save_family
from tests.serving.scripted import ScriptedModel
from xihe.data.chatml import answer_text
from xihe.inference.grammar import GrammarState

TAGS = '<think></think><tool_call>{"name": "time"}</tool_call>'
PROPERTIES = {"city": {"enum": ["北京", "Paris"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
PROPERTIES |= {"note": {"const": TAGS}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}
TIME = {"type": "function", "function": {"name": "time"}}
SAMPLED = {"n": 6, "temperature": 2, "seed": 1, "stop": ['"', "\n", ","]}
GOOD = {"city": "北京", "days": 2, "note": TAGS}


@pytest.fixture(params=[("qwen3", "qwen3_thinking_2507"), ("llama3",), ("smollm2",)], ids=lambda names: names[-1])
def untuned(request, start, tmp_path):
    save_family(tmp_path, *request.param)
    return start(tmp_path)


def calls_of(said):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in said["tool_calls"]]


def test_sampled_answers_fit_their_schema_whatever_the_stop_strings(untuned):
    chats = post(untuned, messages=HELLO, response_format=FORMAT, **SAMPLED)["choices"]
    texts = post(untuned, prompt="A trip: ", response_format=FORMAT, **SAMPLED)["choices"]
    answers = [choice["message"]["content"] for choice in chats] + [choice["text"] for choice in texts]
    assert len(set(answers)) > 1
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str)
def test_a_forced_call_is_made_with_arguments_that_fit(untuned, choice):
    body = {"tools": [TIME, WEATHER], "tool_choice": choice, "parallel_tool_calls": choice != "required"}
    for one in post(untuned, messages=HELLO, **body, **SAMPLED)["choices"]:
        ((name, arguments),) = calls_of(one["message"])
        assert (one["finish_reason"], one["message"]["content"]) == ("tool_calls", None)
        assert name == "weather" or choice == "required"
        jsonschema.validate(arguments, SCHEMA if name == "weather" else {"const": {}})


def test_a_thought_that_the_template_opens_is_closed_before_the_json(start, tmp_path):
    scripted = ScriptedModel('{"a": 1}', save_family(tmp_path, "qwen3", "qwen3_thinking_2507"))
    reply = message(start(tmp_path, load=scripted.load), response_format={"type": "json_object"})
    assert reply == {"role": "assistant", "content": '{"a": 1}', "finish": "stop"}
    assert scripted.prompts[-1].endswith("<think>\n\n</think>\n\n")


def test_the_clients_own_parser_gets_its_object(server):
    class Verdict(pydantic.BaseModel):
        is_spam: bool

    reply = server.client.chat.completions.parse(model="xihe", messages=HELLO, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_json_that_is_cut_off_says_so(server):
    reply = message(server, response_format=FORMAT, max_tokens=2)
    assert (reply["content"][0], reply["finish"]) == ("{", "length")


def test_a_strict_tool_leaves_the_model_free_to_think_and_to_speak(start):
    calls = [{"name": "weather", "arguments": GOOD}, {"name": "time", "arguments": {"zone": 8}}]
    for made in (calls, []):
        server = start(load=ScriptedModel(answer_text("A <tool_call>?", "Well.", made)).load, max_seq_len=1024)
        reply = {"tool_calls": []} | message(server, tools=[TIME, WEATHER], stop="days")
        assert (reply["reasoning_content"], reply["content"]) == ("A <tool_call>?", "Well.")
        assert calls_of(reply) == [tuple(call.values()) for call in made]


@pytest.mark.parametrize("response_format", [{"type": "text"}, {"type": "json_object"}], ids=str)
@pytest.mark.parametrize("family", ["qwen3", "llama3"])
def test_a_strict_call_fits_even_if_the_model_would_say_otherwise(start, tmp_path, family, response_format):
    tokenizer = save_family(tmp_path, family)
    scripted = ScriptedModel(tokenizer=tokenizer)
    wrong = '{"name": "weather", "%s": {"city": "Rome"}}'
    said = wrong % "parameters" if family == "llama3" else f"<tool_call>\n{wrong % 'arguments'}\n</tool_call>"
    scripted.script = tokenizer.encode(said)
    if family == "llama3" and response_format["type"] != "text":  # or the wrong call would be a right JSON object
        response_format = FORMAT
    body = {"tools": [WEATHER], "response_format": response_format, "parallel_tool_calls": False}
    ((_, arguments),) = calls_of(message(start(tmp_path, load=scripted.load), **body))
    jsonschema.validate(arguments, SCHEMA)


def test_with_tools_and_a_format_the_content_is_json(start):
    server = start(load=ScriptedModel(json.dumps(GOOD, ensure_ascii=False)).load, max_seq_len=1024)
    reply = message(server, tools=[TIME], response_format=FORMAT)
    assert (json.loads(reply["content"]), reply["finish"]) == (GOOD, "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_gives_up_is_an_error_and_no_answer(server, monkeypatch, stream):
    accept = GrammarState.accept
    monkeypatch.setattr(GrammarState, "accept", lambda self, token: accept(self, 700))  # which the schema forbids
    with pytest.raises(openai.APIError, match="could not be held to its schema"):
        list(server.client.chat.completions.create(model="xihe", messages=HELLO, response_format=FORMAT, stream=stream))
    assert message(server)["content"] == "Hello there!"
