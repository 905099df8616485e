"""Layouts that other tools write, marked answers, and the naming of what is left out."""

import json

import pandas
import pytest

import xihe
from tests.support import write_rows
from xihe.base.errors import UserError
from xihe.data.fields import Fields
from xihe.data.layouts import is_layout, parse_record
from xihe.data.prompts import read_prompt
from xihe.data.reader import Skipped, read_records
from xihe.data.records import Chat, Pair, Turn, as_messages
from xihe.dataset import load_data

Q, A = as_messages("Q", "A")


@pytest.fixture
def read(tmp_path):
    """The records of these rows. `read.notes` has what the reader said."""

    def read(*rows, parse=parse_record, **settings):
        write_rows(path := tmp_path / "rows.jsonl", rows)
        return list(read_records(path, parse, note=read.notes.append, **settings))

    read.notes = []
    return read


def chat(*texts):
    return Chat(tuple(Turn(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)))


@pytest.mark.parametrize(
    ("rows", "unused"),
    [
        ([{"question": "Q", "answer": "A", "note": " ", "tags": [], "x": None, "input": float("nan")}], None),
        ([{"question": "Q", "answer": "A"}] * 20 + [{"question": "Q", "answer": "A", "Hint": 0}], "hint"),
        ([{"messages": [Q | {"name": "Li"}, A], "history": [["x", "y"]]}], "history, messages.name"),
        ([{"messages": json.dumps([Q, A | {"weight": 0.5}]), "label": True}], "label, messages.weight"),
        ([{"messages": [Q | {"train": True}, A | {"train": True}], "answer": "B"}], "answer, messages.train"),
        ([{"messages": [Q | {"content": [{"text": "Q", "cite": "x"}]}, A]}], "messages.content.cite"),
        ([{"messages": [Q, A | {"tool_calls": [{"id": "1", "name": "f", "kw": {"a": 1}}]}]}], "messages.tool_calls.kw"),
        ([{"q": "Q", "a": "A", "system": "S", "system_prompt": "T", "thinking": True}], "system_prompt, thinking"),
        ([{"prompt": "Q", "chosen": "A", "rejected": "B", "reasoning": "R"}], "reasoning"),
        ([{"instruction": "Q", "output": ["A", "B", "C"]}], "output between the best and the worst"),
        ([{"instruction": "Q", "name": "n", "instances": [{"output": "A", "score": 1}]}], "name, score"),
        ([{"text": "T", "source": "s", "id": 1}], "id"),
    ],
)
def test_each_key_that_holds_data_and_is_not_used_is_named(read, rows, unused):
    assert len(read(*rows)) == len(rows)
    assert read.notes == ([f"not using the field(s) {unused}"] if unused else [])


def test_labelled_text_is_read_as_documents_with_the_flags_that_make_it_chats(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("text,category\nWhere is my card?,card_arrival\n")
    for _ in ("tokenized", "from the cache"):
        assert xihe.check_data(path)["kind"] == "text"
        said = capsys.readouterr().err
        assert "not using the field(s) category" in said and "--question_fields text --answer_field category" in said


def shown(tmp_path, tokenizer, *rows):
    data = load_data([write_rows(tmp_path / "chats.jsonl", rows)], tokenizer, 128)
    tokens, is_target = data[0]
    return tokens.tolist(), tokenizer.decode(tokens[is_target].tolist(), show_control=True), data.dropped


@pytest.mark.parametrize(
    "wrong",
    [
        *({"role": "assistant", "content": "54", key: False} for key in ("loss", "train", "Training", "loss_mask")),
        *({"role": "assistant", "content": "54", "weight": weight} for weight in (0, 0.0, "0", "False")),
        {"from": "gpt", "value": "54", "weight": 0},
        {"role": "assistant", "content": [{"type": "text", "text": "54", "train": False}]},
    ],
)
def test_a_marked_answer_is_context(tmp_path, tokenizer, wrong):
    later = [Q | {"loss": False}, A | {"loss": True, "weight": 1}]
    unmarked, both, _ = shown(tmp_path, tokenizer, {"messages": [*as_messages("Q", "54"), Q, A]})
    assert both == "54<|im_end|>A<|im_end|>"
    assert shown(tmp_path, tokenizer, {"messages": [Q, wrong, *later]}) == (unmarked, "A<|im_end|>", 0)


def test_a_chat_whose_answers_are_all_marked_is_dropped_and_counted(tmp_path, tokenizer, capsys):
    assert shown(tmp_path, tokenizer, {"messages": [Q, A | {"weight": 0}]}, {"q": "Q", "a": "B"})[1:] == (
        "B<|im_end|>",
        1,
    )
    assert "1 answer(s) are marked as not to be trained on" in capsys.readouterr().err


def test_a_marked_answer_is_no_reference_and_a_partly_marked_one_is_refused(read):
    assert read({"messages": [Q, A | {"loss": False}]}, parse=read_prompt)[0].answer is None
    with pytest.raises(UserError, match="only a part of an answer"):
        read({"messages": [Q, A | {"content": [{"text": "x", "train": False}, {"text": "y"}]}]})


@pytest.mark.parametrize("row", [{"messages": [Q, A, Q, A]}, {"q": "Q", "a": "A", "history": [["Q", "A"]]}])
def test_a_mark_on_the_row_is_for_all_its_answers(read, row):
    marks = [{"train": False}, {"Train": "FALSE"}, {"loss_mask": 0}, {"train": True}, {"train": "G7"}, {"weight": 0}]
    records = read(*(row | mark for mark in marks))
    assert [sum(turn.is_target for turn in record.turns) for record in records] == [0, 0, 0, 2, 2, 2]


@pytest.mark.parametrize("mark", [{"kto_tag": False}, {"kto_tag": "False"}, {"kto_tag": 0}, {"label": "FALSE"}])
def test_an_answer_that_is_tagged_as_bad_is_refused(read, mark):
    with pytest.raises(UserError, match="line 2: this is unpaired"):
        read(*({"instruction": "Q", "output": "A"} | tag for tag in ({"kto_tag": True}, mark)))


@pytest.mark.parametrize(
    "more",
    [
        {"options": {"temperature": 0.7}},
        {"options": '{"seed": 1, "stop": ["A"]}'},
        {"options": "-l"},
        {"choice": "a b"},
    ],
)
def test_options_that_are_no_answers_to_choose_from_leave_a_chat(read, more):
    assert read({"prompt": "Q", "response": "Use ls"} | more) == [chat("Q", "Use ls")]
    assert read.notes == [f"not using the field(s) {next(iter(more))}"]


@pytest.mark.parametrize(("options", "answer"), [("x|y", "B"), ("red, blue", "red"), ("A. x B. y", "So it is B")])
def test_options_in_one_text_make_no_chat(read, options, answer):
    with pytest.raises(UserError, match="multiple-choice"):
        read({"question": "Q", "options": options, "answer": answer})


def called(ids, results):
    calls = [{"id": name, "function": {"name": "f", "arguments": {"of": name}}} for name in ids]
    given = [{"role": "tool", "tool_call_id": name, "content": name} for name in results]
    return [{"role": "assistant", "tool_calls": calls}, *given]


def test_parallel_results_follow_the_order_of_their_calls(read):
    (record,) = read({"messages": [Q, *called("cab", "bca"), *called("ab", "ba"), *called("ab", "yx"), A]})
    assert "".join(turn.content for turn in record.turns if turn.role == "tool") == "cab" + "ab" + "yx"
    assert not read.notes
    with pytest.raises(UserError, match="a tool call has no result"):
        read({"messages": [Q, *called("ab", "b"), A]})


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
@pytest.mark.parametrize("indent", [0, 2])
def test_a_table_that_pandas_saved_as_one_object_is_refused_with_the_mend(tmp_path, orient, indent):
    table, path = pandas.DataFrame({"q": ["Q", "R"], "a": ["A", "B"]}), tmp_path / "a.json"
    table.to_json(path, orient=orient, indent=indent)
    with pytest.raises(UserError, match='orient="records"'):
        list(read_records(path, parse_record))
    table.to_json(path, orient="records", indent=indent)
    assert list(read_records(path, parse_record)) == [chat("Q", "A"), chat("R", "B")]


ODD = ('It\'s "so"\n', "是\\\u3000😀")


@pytest.mark.parametrize(
    "row",
    [
        {"q": "Q", "a": "A", "history": [list(ODD)]},
        {"q": "Q", "a": "A", "history": [ODD]},
        {"messages": [*as_messages(*ODD), Q | {"name": None}, A | {"train": True}]},
    ],
)
def test_a_list_that_pandas_saved_in_a_cell_is_read(tmp_path, row):
    pandas.DataFrame([row]).to_csv(path := tmp_path / "a.csv")
    assert list(read_records(path, parse_record)) == [chat(*ODD, "Q", "A")]


def test_a_context_may_be_a_list_of_texts_and_any_other_shape_points_to_the_flags(read):
    row = {"question": "Q", "answer": "A"}
    assert read(row | {"context": ["P", "R"]}, row | {"context": []}) == [chat("Q\nP\nR", "A"), chat("Q", "A")]
    for context in ([1, 2], {"title": ["T"]}, [["T", ["S"]]]):
        with pytest.raises(UserError, match="--question_fields"):
            read(row | {"context": context})


def test_reasoning_beside_an_answer_goes_inside_think(tmp_path, tokenizer):
    row = {"Question": "7 x 8?", "Complex_CoT": "Seven eights.", "Response": "56."}
    assert shown(tmp_path, tokenizer, row)[1] == "<think>\nSeven eights.\n</think>\n\n56.<|im_end|>"


@pytest.mark.parametrize("names", [("human", "assistant"), ("input", "output"), ("User", "Bot")])
def test_an_entry_may_hold_a_whole_exchange(read, names):
    exchanges = [dict(zip(names, texts, strict=True)) for texts in (("3+4?", "7."), ("+1?", "8."))]
    assert read({"conversation": exchanges}) == [chat("3+4?", "7.", "+1?", "8.")]


def test_calls_in_turns_of_their_own_are_one_answer(read):
    calls = [{"name": name, "arguments": {}} for name in "fg"]
    turns = [{"role": "tool_call", "content": json.dumps(call)} for call in calls]
    (record,) = read({"messages": [Q, A, *turns, *[{"role": "tool_response", "content": "ok"}] * 2, A]})
    assert record.turns[1:4] == (Turn("assistant", "A", calls=tuple(calls)), Turn("tool", "ok"), Turn("tool", "ok"))


SO_FAR = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Q\n\nmore\n\nAssistant:"
ASKED = [*as_messages("Hi", "Yes?"), Q | {"content": "Q\n\nmore"}]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": f"{SO_FAR} A", "rejected": f"{SO_FAR} B"},
        {"prompt": SO_FAR, "chosen": "A", "rejected": "B"},
        {"messages": [*ASKED, A], "rejected_response": "B"},
        {"messages": [*ASKED, A], "rejected_messages": [*ASKED, A | {"content": "B"}]},
        {"history": [["Hi", "Yes?"]], "query": "Q\n\nmore", "response": "A", "rejected_response": "B"},
        {"messages": ASKED, "response_chosen": "A", "response_rejected": "B"},
    ],
)
def test_every_layout_gives_the_same_pair(read, row):
    assert read(row) == [Pair(*(chat("Hi", "Yes?", "Q\n\nmore", answer) for answer in "AB"))]
    assert not read.notes


@pytest.mark.parametrize("key", ["answer", "output"])
@pytest.mark.parametrize("answer", [[], [{"entity": "北京"}, {"entity": "Rome"}]])
def test_a_list_of_objects_is_an_answer_in_json_and_not_a_pair(read, key, answer):
    assert read({"question": "Q", key: answer}) == [chat("Q", json.dumps(answer, ensure_ascii=False))]


def spans(*texts):
    return [{"text": text, "answer_start": 0} for text in texts]


@pytest.mark.parametrize(
    "row",
    [
        {"data": [{"paragraphs": [{"context": "P", "qas": [{"question": "Q", "answers": spans("A", "A")}]}]}]},
        {"context": "P", "qas": [{"question": "Q", "answers": spans("A"), "is_impossible": False}]},
        {"context": "P", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}},
        {"passage": "P", "question": "Q", "answers": ["A"]},
        {"passage": "P", "question": "Q", "answer": "A"},
    ],
)
def test_a_question_keeps_its_passage(read, row):
    assert read(row) == [chat("Q\nP", "A")]


def test_squads_answers_may_be_named_with_the_flags(read):
    row = {"context": "P", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}}
    assert read(row, fields=Fields(("context", "question"), ("answers",))) == [chat("P\nQ", "A")]


def test_squads_further_answers_are_named_or_scored_and_a_bad_question_is_skipped_alone(read):
    qas = [{"question": "Q", "answers": given} for given in (spans("A", "a", "A"), spans(" "), [])]
    article, skipped = {"paragraphs": [{"context": "P", "qas": qas}, {"context": "P2", "qas": []}]}, Skipped()
    assert read(article, skipped=skipped) == [chat("Q\nP", "A"), chat("Q\nP", "unanswerable")]
    assert skipped.examples == ["line 1, entry 2: turn 2 (assistant) is empty"]
    assert "answers after the first" in read.notes.pop()
    assert read(article, parse=read_prompt, skipped=Skipped())[0].also_right == ("a",)
    assert "answers after the first" not in read.notes.pop()


def test_paragraphs_that_are_not_squads_stay_one_row(read):
    row = {"title": "T", "paragraphs": ["一", "二"]}
    assert read(row, fields=Fields(("title",), ("paragraphs",))) == [chat("T", '["一", "二"]')]


def test_which_cells_make_a_header():
    headers = ["text", "问题 答案", "题目 选项a 选项b 正确答案", "question choices answerkey", "ctx endings label"]
    assert all(is_layout(names.split()) for names in headers)
    assert not any(is_layout(names.split()) for names in ["question", "output", "label", "a b c", "7 rejected"])


@pytest.mark.parametrize("language", ["en", "zh"])
def test_real_squad_files_are_read_whole(real_data, language):
    path = real_data / "tasks" / f"xquad_{language}.json"
    wanted = [
        chat(f"{qa['question']}\n{paragraph['context']}", qa["answers"][0]["text"])
        for article in json.loads(path.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]
    assert list(read_records(path, parse_record)) == wanted and len(wanted) == 632


def test_real_answers_that_are_objects_come_back_as_json(real_data):
    path = real_data / "tasks" / "buses_train.jsonl"
    wanted = [json.loads(line)["answer"] for line in path.read_bytes().splitlines()]
    assert [json.loads(record.turns[1].content) for record in read_records(path, parse_record)] == wanted
