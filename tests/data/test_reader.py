import gzip
import io
import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import run
from xihe.base.errors import UserError
from xihe.data import jsonfile
from xihe.data.layouts import parse_record
from xihe.data.reader import Skipped, read_records
from xihe.data.records import Chat, Document, Turn
from xihe.data.sources import find_files

ROWS = [{"text": "你好\u2028world"}, {"text": "two\nlines"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


def read(tmp_path, content, name="data.jsonl", skipped=None):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_records(tmp_path / name, parse_record, skipped))


SAVED_AS = {
    "clean.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") + b"\n" for line in LINES.split("\n")[:2]),
    "utf16.jsonl": LINES.encode("utf-16"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blanks.jsonl": "\n  \n" + LINES.replace("\n", "\n\n"),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "unended.jsonl": LINES.rstrip(),
    "case.jsonl": LINES.replace('"text"', '"Text"'),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"data": ROWS}),
    "wrapped_pretty.json": json.dumps({"about": {"data": [{}]}, "Data": ROWS, "n": 2}, indent=1).encode("utf-16"),
    "packed.JSONL.GZ": gzip.compress(LINES.encode("utf-8-sig"), mtime=0),
    "packed.json.gz": gzip.compress(json.dumps(ROWS).encode(), mtime=0),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, SAVED_AS[name], name) == [Document(row["text"]) for row in ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '\n{"text": "cut', "line 4: not valid JSON"),
        (LINES.encode() + b'{"text": "\xff"}', "line 3: the text is not valid UTF-8"),
        ('{"text": "你好世界"}'.encode("gbk"), "line 1: the text is not valid UTF-8"),
        (b'[\n{"text": "a"},\n{"text": "\xff"}]', "line 3: the text is not valid UTF-8"),
        ('[\n{"text": "a"},\n{"text":\n oops}]', "line 4: not valid JSON"),
        ('[\n{"text": "a"},\n', "line 3: the file ends before"),
        ('{"v": 1,\n"data": [\n{"text": "a"},\n{"txt": "b"}]}', "line 4: expected the keys"),
        ('{"data": [\n{"text": "a"},\n', "line 3: the file ends before"),
        ('{"text": "\\ud83d"}', "line 1: .* half of a character"),
        ('{"text": "a", "Text": "b"}', "line 1: .* appears twice"),
        ('{"text": ' + "[" * 50_000, "line 1: .* nested too deeply"),
    ],
    ids=range(11),
)
def test_a_broken_file_is_reported_by_line(tmp_path, content, message):
    with pytest.raises(UserError, match=f"data.jsonl, {message}"):
        read(tmp_path, content)


def test_a_cut_gzip_file_is_never_read_as_a_shorter_one(tmp_path):
    with pytest.raises(UserError, match="cut off"):
        read(tmp_path, gzip.compress(LINES.encode() * 5000)[:-20], "data.jsonl.gz", Skipped())


def test_bad_rows_can_be_skipped_and_counted(tmp_path):
    skipped = Skipped()
    assert len(read(tmp_path, '{"txt": 1}\n' + LINES + "{", skipped=skipped)) == 2
    assert skipped.count == 2
    assert [example.split(":")[0] for example in skipped.examples] == ["line 1", "line 4"]


@pytest.mark.parametrize("form", ['{{"text": "a"}}\n{}\n', '[{{"text": "a"}},\n{}]'])
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, form):
    monkeypatch.setattr(jsonfile, "MAX_ROW_CHARS", 100)
    with pytest.raises(UserError, match="line 2: the row is longer than the limit"):
        read(tmp_path, form.format(json.dumps({"text": "x" * 500})))


def test_a_wrapper_may_be_longer_than_a_row_and_its_other_keys_are_named(monkeypatch):
    monkeypatch.setattr(jsonfile, "MAX_ROW_CHARS", 100)
    content, notes = json.dumps({"version": 2, "data": ROWS * 3000, "test": ROWS[:1], "empty": ""}).encode(), []
    rows = jsonfile.json_rows(io.BufferedReader(io.BytesIO(content)), Path("x"), notes.append)
    assert [row.value for row in rows] == ROWS * 3000
    assert notes == ["not using the field(s) version, test, outside the rows"]


@pytest.mark.parametrize("ending", ["", "} {}", ', "a": }'])
def test_a_wrapper_that_ends_badly_is_refused(tmp_path, ending):
    with pytest.raises(UserError, match=r"what follows the rows|line 1"):
        read(tmp_path, '{"data": [{"text": "a"}]' + ending)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_row_with_a_data_key_is_not_a_wrapper(tmp_path, copies):
    assert read(tmp_path, (json.dumps({"data": ROWS, "text": "own"}) + "\n") * copies) == [Document("own")] * copies


@given(st.lists(st.fixed_dictionaries({"text": st.text()})), st.integers(1, 30), st.sampled_from([None, 1]))
def test_an_array_streams_whole_wherever_its_chunks_end(rows, chunk_size, indent):
    text = io.StringIO(json.dumps(rows, indent=indent))
    streamed = list(jsonfile._array_rows(text, Path("x"), chunk_size))
    assert [row.value for row in streamed] == rows
    assert [row.place for row in streamed] == [f"line {2 + 3 * index if indent else 1}" for index in range(len(rows))]


TURNS = [("system", "S"), ("user", "Q\nmore"), ("assistant", "A"), ("user", "Q2\nIn"), ("assistant", "A2")]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": role, "content": text} for role, text in TURNS]},
        {"conversations": [{"Role": role.title(), "Content": text} for role, text in TURNS]},
        {"conversations": SHAREGPT, "tools": "[]"},
        {"conversations": SHAREGPT[1:], "system": "S"},
        {"conversations": [{"content": text} for _, text in TURNS[1:]], "system": "S"},
        {"system": "S", "history": [["Q\nmore", "A"]], "instruction": "Q2", "input": "In", "output": "A2", "text": "x"},
        {"system": "S", "history": [["Q\nmore", "A"]], "Question": "Q2", "context": "In", "Answer": "A2", "id": 7},
        {"system": "S", "history": '[["Q\\nmore", "A"]]', "query": "Q2\nIn", "response": "A2", "input": None},
        {
            "system": "S",
            "history": [["Q\nmore", "A"]],
            "instruction": "Q2",
            "instances": [{"input": "In", "output": "A2"}],
        },
        {
            "prompt": [{"role": role, "content": text} for role, text in TURNS[:-1]],
            "completion": [ANSWER | {"content": "A2"}],
        },
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]},
        {"messages": json.dumps([{"role": role, "content": text} for role, text in TURNS])},
    ],
)
def test_every_layout_gives_the_same_chat(tmp_path, row):
    assert read(tmp_path, json.dumps(row)) == [Chat(tuple(Turn(*turn) for turn in TURNS))]


def test_each_instance_is_a_chat(tmp_path):
    row = {"instruction": "Double", "instances": [{"input": 1, "output": 2}, {"input": 2, "output": 4}]}
    assert [[turn.content for turn in chat.turns] for chat in read(tmp_path, json.dumps(row))] == [
        ["Double\n1", "2"],
        ["Double\n2", "4"],
    ]


def test_a_number_stays_as_it_was_typed(tmp_path):
    assert read(tmp_path, '{"instruction": "Price?", "input": 0, "output": 3.10}')[0].turns == (
        Turn("user", "Price?\n0"),
        Turn("assistant", "3.10"),
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"conversations": [{"content": "S"}, {"content": "Q"}, {"content": "A"}]}, "without roles"),
        ({"conversations": [{"speaker": "bot", "content": "A"}, {"content": "Q"}]}, "speaker"),
        ({"messages": [QUESTION, {"content": "A"}]}, '"role" must be text'),
        ({"messages": [QUESTION]}, "no assistant turn"),
        ({"messages": [QUESTION, ANSWER | {"content": " "}]}, "turn 2 .assistant. is empty"),
        ({"messages": [QUESTION, {"role": "critic", "content": "x"}, ANSWER]}, "'critic' is not supported"),
        ({"messages": [QUESTION, ANSWER, {"role": "tool", "content": "x"}]}, "no tool call comes before"),
        ({"messages": [QUESTION, ANSWER | {"tool_calls": [{}]}]}, '"name" must be text'),
        ({"messages": [QUESTION, ANSWER | {"function_call": {"name": "f", "arguments": "{cut"}}]}, "not valid JSON"),
        ({"messages": [QUESTION | {"content": [{"type": "image_url"}]}, ANSWER]}, "reads only text"),
        ({"messages": [QUESTION, ANSWER], "images": ["a.png"]}, "reads only text"),
        ({"messages": [QUESTION, ANSWER | {"content": "", "reasoning": "Hm"}]}, "is empty"),
        ({"messages": [QUESTION, ANSWER], "tools": ["search"]}, "list of functions"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "multiple-choice"),
        ({"question": "Q", "answer": "42", "response": "It is 42"}, 'both "answer" and "response"'),
        ({"instruction": "Q", "instances": []}, "instances"),
        ({"messages": [QUESTION, ANSWER | {"loss": "maybe"}]}, "must be true, false, 1 or 0"),
        ({"question": "Q", "answer": float("nan")}, "This row has: question. "),
        ({"question": "Q", "answer": ["x", "y"]}, '"answer" is a list'),
        ({"prompt": [QUESTION], "completion": []}, '"completion" is a list'),
        ({"chosen": [QUESTION, ANSWER | {"loss": False}], "rejected": [QUESTION, ANSWER]}, "marked as not"),
        ({"messages": [QUESTION, ANSWER], "label": False}, "unpaired"),
        ({"instruction": "Q", "output": None}, "This row has: instruction"),
        ({"instruction": "Q", "output": "A", "history": ["Q", "A"]}, "pairs"),
        ({"body": "x"}, "This row has: body"),
    ],
)
def test_a_row_that_could_be_misread_is_refused_with_the_cause(tmp_path, row, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        read(tmp_path, json.dumps(row))


def test_paths_may_be_several_or_joined_by_commas_or_a_folder(tmp_path, capsys):
    (tmp_path / "sub").mkdir()
    a, b, comma, _, _ = paths = [
        tmp_path / name for name in ("a.json", "sub/b.jsonl.gz", "x,y.jsonl", "n.txt", ".h.json")
    ]
    for path in paths:
        path.touch()
    assert find_files([f"{a}, {b}", str(comma)]) == find_files([str(tmp_path)]) == [a, b, comma]
    assert "n.txt" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"missing\.jsonl: no such file"):
        find_files([f"{a},missing.jsonl"])


def test_the_reader_needs_only_the_standard_library():
    assert run([sys.executable, "-S", "-c", "import xihe.data.reader as r; print(r.__name__)"]).stdout.strip()


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("sft/alpaca_en_demo.json", 945),
        ("sft/alpaca_zh_demo.json", 952),
        ("sft/belle_seed_tasks_zh.jsonl", 168),
        ("sft/glaive_toolcall_en_demo.json", 253),
        ("sft/gsm8k_chat_en.jsonl", 479),
        ("sft/oaast_sft_zh.json", 660),
        ("sft/reason_tool_use_en.jsonl", 46),
        ("sft/self_instruct_en.jsonl", 167),
        ("sft/stock_function_call_en.jsonl", 92),
        ("domain/zh_song_ci.jsonl.gz", 8649),
    ],
)
def test_real_files_are_read_whole(real_data, name, rows):
    assert sum(1 for _ in read_records(real_data / name, parse_record)) == rows


def test_the_real_chats_whose_tool_call_was_translated_into_prose_are_named(real_data):
    skipped = Skipped()
    assert len(list(read_records(real_data / "sft/glaive_toolcall_zh_demo.json", parse_record, skipped))) == 245
    assert ["no tool call comes before" in example for example in skipped.examples] == [True, True]
