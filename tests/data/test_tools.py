"""Tool calls and reasoning: one chat in every layout, and the exported template."""

import json
import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support import write_rows
from xihe.data.chatml import as_plain_turns
from xihe.data.messages import parse_chat
from xihe.data.tokenizer import BUILT_IN
from xihe.dataset import load_data

TOOL = {"name": "getWeather", "parameters": {"type": "object", "properties": {"cityName": {"maxLength": 20}}}}
CALL = {"name": "getWeather", "arguments": {"cityName": "北京", "days": 2, "scale": 1.5, "exact": True, "at": None}}
AS_STRING = CALL | {"arguments": json.dumps(CALL["arguments"], separators=(",", ":"))}
ASK, RESULT = {"role": "user", "content": "冷吗？"}, '{"low": -3}'
THOUGHT_OUT = {"role": "assistant", "reasoning_content": "Below zero.", "content": "冷。"}


def parts(role, *typed):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in typed]}


LAYOUTS = {
    "OpenAI": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            ASK,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "type": "function", "function": AS_STRING}],
            },
            {"role": "tool", "tool_call_id": "1", "content": RESULT},
            THOUGHT_OUT,
        ],
    },
    "OpenAI legacy": {
        "functions": [TOOL],
        "messages": [
            ASK,
            {"role": "assistant", "function_call": AS_STRING},
            {"role": "function", "content": RESULT},
            THOUGHT_OUT,
        ],
    },
    "data, not strings": {
        "tools": [TOOL],
        "messages": [
            ASK,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": {"low": -3}},
            THOUGHT_OUT,
        ],
    },
    "ShareGPT": {
        "tools": json.dumps([TOOL]),
        "conversations": [
            {"from": "human", "value": "冷吗？"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": RESULT},
            {"from": "gpt", "value": "<think>\nBelow zero.\n</think>\n\n冷。"},
        ],
    },
    "ms-swift": {
        "tools": json.dumps([TOOL]),
        "messages": [
            ASK,
            {"role": "tool_call", "content": json.dumps(CALL)},
            {"role": "tool_response", "content": RESULT},
            THOUGHT_OUT,
        ],
    },
    "tools on the system turn": {
        "conversations": [
            {"role": "system", "content": "", "tools": json.dumps([TOOL])},
            ASK,
            {"role": "assistant", "tool_calls": json.dumps([{"name": CALL["name"], "args": CALL["arguments"]}])},
            {"role": "tool", "content": RESULT},
            THOUGHT_OUT,
        ],
    },
    "typed parts": {
        "tools": json.dumps([{"type": "function", "function": TOOL}]),
        "messages": [
            parts("user", ("text", "冷吗？")),
            parts("assistant", ("tool_call", json.dumps(CALL))),
            parts("tool", ("text", RESULT)),
            parts("assistant", ("reasoning", "\nBelow zero.\n"), ("text", "冷。")),
        ],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_tokens_and_mask(tmp_path, tokenizer, layout):
    tokens, is_target = load_data([write_rows(tmp_path / "chat.jsonl", [LAYOUTS[layout]])], tokenizer, 512)[0]
    call = (
        '{"name": "getWeather", "arguments": {"cityName": "北京", "days": 2, "scale": 1.5, "exact": true, "at": null}}'
    )
    assert tokenizer.decode(tokens[is_target].tolist(), show_control=True) == (
        f"<tool_call>\n{call}\n</tool_call><|im_end|><think>\nBelow zero.\n</think>\n\n冷。<|im_end|>"
    )
    assert tokenizer.decode(tokens[~is_target].tolist(), show_control=True) == (
        f'<|im_start|>system\n<tools>\n{{"type": "function", "function": {json.dumps(TOOL)}}}\n</tools>\n'
        'Call one as <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n冷吗？<|im_end|>\n<|im_start|>assistant\n\n"
        f"<|im_start|>user\n<tool_response>\n{RESULT}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


TEXT = st.lists(st.sampled_from(["\n", " ", "a", "好", "🙂", '"', "<", "&", "7"]), max_size=4).map("".join)
SAID = TEXT.filter(str.strip)
CALLS = st.lists(
    st.fixed_dictionaries(
        {"name": SAID, "arguments": st.dictionaries(TEXT, TEXT | st.integers() | st.none(), max_size=2)}
    ),
    min_size=1,
    max_size=2,
)


@pytest.fixture(scope="module")
def stock():
    return transformers.AutoTokenizer.from_pretrained(BUILT_IN)


@given(st.none() | SAID, st.booleans(), SAID, TEXT, TEXT, CALLS, st.lists(TEXT, min_size=1, max_size=3), SAID)
def test_the_exported_template_gives_our_tokens_and_a_hermes_parser_gets_the_calls_back(
    tokenizer, stock, system, listed, question, thought, remark, calls, results, answer
):
    messages = [
        *([{"role": "system", "content": system}] if system else []),
        {"role": "user", "content": [{"type": "text", "text": question}] * 2},
        {"role": "assistant", "reasoning": thought, "content": remark, "tool_calls": [{"function": c} for c in calls]},
        *({"role": "tool", "content": result} for result in results),
        {"role": "assistant", "content": answer},
    ]
    tools = [{"type": "function", "function": TOOL | {"description": answer}}, TOOL] if listed else None
    chat = parse_chat({"messages": messages, "tools": tools})
    ((ids, _, _),) = tokenizer.encode_records([chat])
    assert ids == stock.apply_chat_template(messages, tools=tools, return_dict=False)
    prompt = stock.apply_chat_template(messages[:-1], tools=tools, add_generation_prompt=True, return_dict=False)
    assert tokenizer.chat_prompt(chat.turns[:-1], chat.tools) == prompt
    said = as_plain_turns(chat).turns[-3].content
    assert [json.loads(found) for found in re.findall("<tool_call>(.*?)</tool_call>", said, re.S)] == calls
