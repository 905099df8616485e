"""--question_fields and --answer_field, and answers that are objects."""

import json

import pytest

import xihe
from gpt_from_scratch import chats as numpy_chats
from gpt_from_scratch.flags import DataFlags
from tests.support import CHATS, chat_rows, write_rows
from xihe.base.errors import UserError
from xihe.data.fields import Fields
from xihe.data.layouts import parse_record
from xihe.data.reader import read_records

FLAGS = {"question_fields": "Title, body", "answer_field": "TAG"}


def exchanges(path, fields=Fields()):  # noqa: B008
    return [[turn.content for turn in chat.turns] for chat in read_records(path, parse_record, fields=fields)]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "data").mkdir()
    (path := tmp_path / "data" / "tickets.csv").write_bytes(
        "\ufeffExport\r\ntag;id;title;body\r\n007;1;Hi;你好\r\nb;2;;Lost\r\n".encode()
    )
    return path


def test_a_table_gives_the_samples_that_its_converted_rows_give(table, tmp_path):
    converted = write_rows(tmp_path / "rows.jsonl", chat_rows([("Hi\n你好", "007"), ("Lost", "b")]))
    wanted = xihe.check_data(converted)["fingerprint"]
    assert (
        xihe.check_data(table, **FLAGS)["fingerprint"]
        == xihe.check_data(table.parent, **FLAGS)["fingerprint"]
        == wanted
    )
    assert (
        xihe.check_data(table, question_fields="body", answer_field="tag")["fingerprint"] != wanted
    )  # not from the cache
    read = numpy_chats.read_chats(DataFlags(data_path=[str(table)], **FLAGS))
    assert [chat.turns[1].content for chat in read] == ["007", "b"]


def test_a_table_mixes_with_files_in_a_known_layout(table, chats, capsys):
    assert xihe.check_data([table, chats], **FLAGS)["rows"] == 2 + len(CHATS)
    assert "not using the field(s) id" in (said := capsys.readouterr().err) and "chats.jsonl lacks one of" in said


def test_a_column_that_is_not_named_stays_out_and_an_empty_cell_is_named(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,system,history,label\nprinter down,SAP,none,hardware\n")
    fields = Fields(("text",), ("label",))
    assert exchanges(path, fields) == [["printer down", "hardware"]]
    path.write_text("text,label\nprinter down,\n")
    with pytest.raises(UserError, match=r"line 2: the answer \(label\) is empty"):
        exchanges(path, fields)


def test_a_misspelt_or_lone_field_is_refused_and_the_real_ones_are_listed(table, chats):
    for path, flags, complaint in [
        (table, FLAGS | {"answer_field": "tags"}, "tag, id, title, body"),
        (chats, FLAGS, "no data file has the fields title, body, tag.* messages"),
        (table, {"question_fields": "title"}, "together with one --answer_field"),
    ]:
        with pytest.raises(UserError, match=complaint):
            xihe.check_data(path, **flags)


def test_labelled_text_without_the_flags_is_pointed_to_them(tuned, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,category\nHi,greeting\n")
    with pytest.raises(UserError, match="give --question_fields and --answer_field"):
        xihe.lora_sft(path, save_dir=tuned.save_dir)


@pytest.mark.parametrize(
    "answer", ["{}", '{"from": "北京", "value": 3.10, "Seats": [1, null, true]}', '{"role": "admin"}']
)
def test_an_answer_that_is_an_object_becomes_its_json_text(tmp_path, answer):
    (path := tmp_path / "a.jsonl").write_text(f'{{"question": "Q", "answer": {answer}}}\n', encoding="utf-8")
    assert exchanges(path) == exchanges(path, Fields(("question",), ("answer",))) == [["Q", answer]]


def test_a_named_list_becomes_json_text_and_a_message_stays_a_message(tmp_path):
    rows = [{"q": "Q", "tags": ["a", "b"]}, {"q": "Q", "tags": {"role": "assistant", "content": "A"}}]
    write_rows(path := tmp_path / "a.jsonl", rows)
    assert exchanges(path, Fields(("q",), ("tags",))) == [["Q", json.dumps(["a", "b"])], ["Q", "A"]]


def test_a_message_with_an_unknown_role_is_refused_and_not_taken_for_json(tmp_path):
    write_rows(path := tmp_path / "a.jsonl", [{"question": "Q", "answer": {"role": "bot", "content": "A"}}])
    with pytest.raises(UserError, match="the role 'bot' is not supported"):
        exchanges(path)
