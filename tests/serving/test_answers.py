import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xihe.data.chatml import answer_text
from xihe.serving.answers import Answer, MarkerScanner, Reading, ReasoningSplitter

CALL = {"name": "weather", "arguments": {"city": "北京"}}


def play(tokenizer, text, stops=(), tools=(), finish="stop", drop=0, **reading):
    answer, pieces = Answer(tokenizer, Reading(stops, tools=tools, **reading)), []
    tokens = tokenizer.encode(text)[: -drop or None]
    for count, token in enumerate(tokens, 1):
        pieces.append(answer.add(token, finish if count == len(tokens) else None)[1])
        if answer.finish:
            break
    return "".join(pieces), answer


@given(st.lists(st.text("ab", max_size=3), max_size=8), st.text("ab", min_size=1, max_size=4))
def test_however_text_is_split_it_passes_up_to_the_marker_and_no_further(pieces, marker):
    cutter = MarkerScanner([marker])
    passed = "".join(map(cutter.feed, pieces))
    assert passed + ("" if cutter.found else cutter.held) == "".join(pieces).partition(marker)[0]


def test_only_what_may_become_a_marker_is_held():
    assert list(map(MarkerScanner(["END"]).feed, ["the E", "N", "TRY E", "ND!"])) == ["the ", "", "ENTRY ", ""]


@pytest.mark.parametrize(
    ("stops", "expected", "finish"),
    [(["🙂好"], "一龘", "stop"), (["好", "龘🙂"], "一", "stop"), (["好了"], "一龘🙂好", "length")],
)
def test_stop_strings_span_tokens_and_a_false_start_is_released(tokenizer, stops, expected, finish):
    text, answer = play(tokenizer, "一龘🙂好", stops, finish="length")
    assert (text, answer.finish) == (expected, finish)


def test_half_a_character_is_never_shown(tokenizer):
    assert play(tokenizer, "好🙂", finish="length", drop=1)[0] == "好"


@pytest.mark.parametrize("words", ["", "Let me look."])
def test_calls_come_back_as_they_were_trained(tokenizer, words):
    text, answer = play(tokenizer, answer_text("", words, [CALL, CALL]), tools=["weather"])
    assert (text, answer.finish) == (words, "tool_calls")
    assert [json.loads(call["function"]["arguments"]) for call in answer.calls] == [CALL["arguments"]] * 2
    assert answer.calls[0]["id"] != answer.calls[1]["id"]


@pytest.mark.parametrize(
    "inside",
    [
        '{"name": "weather"',
        "oops</tool_call>",
        "[]</tool_call>",
        '{"name": "other"}</tool_call>',
        '{"name": "weather", "arguments": 3}</tool_call>',
    ],
)
def test_a_call_that_cannot_be_made_stays_text(tokenizer, inside):
    text, answer = play(tokenizer, f"Hm.\n<tool_call>{inside}", tools=["weather"])
    assert (text, answer.calls, answer.finish) == (f"Hm.\n<tool_call>{inside}", [], "stop")


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<th", "</th", "ink>", "\n", " ", "a", "\na"]), min_size=1),
    st.sampled_from(["possible", "begun"]),
)
def test_however_an_answer_is_split_its_reasoning_is_what_stands_in_its_opening_tags(pieces, start):
    splitter, text = ReasoningSplitter(start), "".join(pieces)
    parts = [splitter.feed(piece, count == len(pieces)) for count, piece in enumerate(pieces, 1)]
    found = re.fullmatch(r"(?s)\s*<think>(.*?)(?:</think>\n*(.*))?", "<think>" * (start == "begun") + text)
    expected = [found[1].strip(), found[2] or ""] if found else ["", text]
    assert ["".join(part) for part in zip(*parts, strict=True)] == expected


@pytest.mark.parametrize("constrained", ["calls", "all"])
def test_a_constrained_call_is_cut_by_no_stop_string_and_by_no_tag_in_its_arguments(tokenizer, constrained):
    arguments = r'{"city": "</tool_call>\n<tool_call>{}</tool_call><think>", "far": 1e999, "near": 0.10}'
    said = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'
    text, answer = play(tokenizer, said, ["\n", "city"], ["weather"], constrained=constrained)
    assert (text, [call["function"]["arguments"] for call in answer.calls]) == ("", [arguments])


def test_a_call_inside_a_json_answer_is_text(tokenizer):
    said = '["<tool_call>", {"name": "weather"}, "</tool_call>"]'
    text, answer = play(tokenizer, said, [","], ["weather"], constrained="all")
    assert (text, answer.calls) == (said, [])
