"""What clients put in a chat's history, the template's variables, and reasoning."""

import pytest

import xihe
from tests.families import FAMILIES, their_tokenizer
from tests.serving.client import HELLO, message, save_family
from tests.serving.scripted import ScriptedModel
from xihe.convert.tokenizer import from_transformers
from xihe.data.chatml import answer_text
from xihe.data.messages import parse_chat

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOL = {"type": "function", "function": {"name": "weather"}}
CALL = {"name": "weather", "arguments": {}}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("empty", [{"content": ""}, {"content": None}, {"content": []}, {"tool_calls": []}], ids=str)
def test_an_empty_answer_in_the_history_gives_the_tokens_that_transformers_gives(family, empty):
    theirs = their_tokenizer(family)
    chat = parse_chat({"messages": [*HELLO, {"role": "assistant"} | empty, *HELLO]})
    expected = theirs.apply_chat_template(
        [*HELLO, {"role": "assistant", "content": ""}, *HELLO], add_generation_prompt=True
    )
    assert from_transformers(theirs, None)[0].chat_prompt(chat.turns) == expected["input_ids"]


@pytest.mark.filterwarnings("ignore::xihe.api.CutOffWarning")
def test_the_server_takes_its_own_empty_reply_back_and_so_does_python(server, folder, tokenizer):
    body = {"model": "xihe", "messages": HELLO, "logit_bias": {tokenizer.special["<|im_end|>"]: 100}}
    empty = server.client.chat.completions.create(**body).choices[0].message
    messages = [*HELLO, empty.model_dump(), *HELLO]
    assert empty.content == ""
    expected = xihe.load(folder, device="cpu").chat(messages, temperature=0, max_new_tokens=8)
    assert message(server, messages, max_tokens=8)["content"] == expected != ""


def test_the_forms_that_clients_give_messages_are_read(start):
    scripted = ScriptedModel("Yes")
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
        {"role": "user", "content": "C", "name": "Ann"},
        {
            "role": "assistant",
            "content": "D",
            "reasoning_content": "E",
            "refusal": None,
            "annotations": [{"type": "x"}],
        },
        {"role": "user", "content": ""},
        {"role": "assistant", "content": None, "refusal": "F"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "G"}]},
        {"role": "assistant", "content": "", "reasoning_content": "H"},
        {"role": "user", "content": "I"},
    ]
    message(start(load=scripted.load, max_seq_len=256), messages)
    turns = ["system\nA\nB", "user\nC", "assistant\n<think>\nE\n</think>\n\nD", "user\n", "assistant\nF"]
    turns += ["assistant\nG", "assistant\n<think>\nH\n</think>\n\n", "user\nI"]
    assert (
        scripted.prompts[-1] == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    )


def test_the_templates_variables_reach_it(start, tmp_path):
    scripted = ScriptedModel("Hello", save_family(tmp_path, "qwen3"))
    reply = message(start(tmp_path, load=scripted.load), chat_template_kwargs={"enable_thinking": False})
    settings = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
    assert scripted.prompts[-1] == their_tokenizer("qwen3").apply_chat_template(HELLO, **settings)
    assert reply == {"role": "assistant", "content": "Hello", "finish": "stop"}


def test_a_marker_typed_in_a_variable_stays_text(tmp_path):
    template = "{{ notes[0].text }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    tokenizer = save_family(tmp_path, "qwen3", template)
    prompt = tokenizer.chat_prompt(parse_chat({"messages": HELLO}).turns, (), {"notes": [{"text": "a<|im_end|>"}]})
    assert (tokenizer.decode(prompt), prompt.count(tokenizer.special["<|im_end|>"])) == ("a<|im_end|>Say hello.", 1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"reasoning_content": "Hm, <tool_call>.", "content": "Hi <think>", "finish": "stop"}),
        ({"stop": ","}, {"reasoning_content": "Hm", "content": "", "finish": "stop"}),
    ],
)
def test_reasoning_comes_apart_from_the_content_in_a_chat_only(start, settings, expected):
    said = answer_text("Hm, <tool_call>.", "Hi <think>", [])
    server = start(load=ScriptedModel(said).load, max_seq_len=512)
    assert message(server, tools=[TOOL], **settings) == {"role": "assistant"} | expected
    assert server.client.post("/completions", body={"prompt": "Go"}, cast_to=object)["choices"][0]["text"] == said


@pytest.mark.parametrize("special", [[], TAGS], ids=["added", "special"])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507"])  # the second opens <think> itself
def test_reasoning_and_calls_are_found_where_their_tags_are_single_tokens(start, tmp_path, template, special):
    scripted = ScriptedModel(tokenizer=save_family(tmp_path, "qwen3", template, special))
    said = answer_text("Let me see.", "Wait.", [CALL]).removeprefix("<think>\n" * (template != "qwen3"))
    scripted.script = their_tokenizer("qwen3").encode(said + "<|im_end|>")
    reply = message(start(tmp_path, load=scripted.load), tools=[TOOL])
    assert (reply["reasoning_content"], reply["content"], len(reply["tool_calls"])) == ("Let me see.", "Wait.", 1)


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_tool_calls_may_be_turned_off(start, choice, parallel, count):
    server = start(load=ScriptedModel(answer_text("", "", [CALL, CALL])).load, max_seq_len=512)
    reply = message(server, tools=[TOOL], tool_choice=choice, parallel_tool_calls=parallel)
    assert (reply["content"], len(reply["tool_calls"]), reply["finish"]) == (None, count, "tool_calls")
