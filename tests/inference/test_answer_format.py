"""A schema or allowed answers in chat.py, eval_model.py and the Python API."""

import io
import json
import warnings
from dataclasses import replace

import jsonschema
import pytest

import xihe
from tests.families import import_family
from tests.support import CHATS, chat_rows, write_rows
from xihe.base.errors import UserError
from xihe.base.flags import parse
from xihe.data.tokenizer import Tokenizer
from xihe.inference.answer_format import AnswerFormat
from xihe.inference.grammar import GrammarState

SCHEMA = {"type": "array", "items": {"enum": ["晴", "雨", 3]}, "minItems": 2, "maxItems": 4}
LABELS = ["退款申请", "查询订单状态", "card, lost"]


@pytest.fixture(scope="module")
def model(tuned):
    return xihe.load(tuned.save_dir, device="cpu")


@pytest.fixture
def failing_grammar(monkeypatch, tokenizer):
    """The library is handed a token that no answer may hold."""
    accept = GrammarState.accept
    monkeypatch.setattr(GrammarState, "accept", lambda state, _: accept(state, tokenizer.encode("~")[0]))


def test_each_way_to_ask_takes_a_schema_and_a_list(model):
    for way in (
        lambda **how: model.chat("1+1=?", **how),
        lambda **how: "".join(model.stream("1+1=?", **how)),
        lambda **how: model.generate(["hi", "你是谁？", "1+1=?"], batch_size=2, **how)[2],
        lambda **how: model.conversation(**how).chat("1+1=?"),
    ):
        jsonschema.validate(json.loads(way(json_schema=SCHEMA, seed=0)), SCHEMA)
        assert way(allowed_answers=LABELS, seed=0) in LABELS


def test_an_answer_that_is_allowed_anyway_does_not_change(model):
    questions, answers = map(list, zip(*CHATS, strict=True))
    assert model.generate(questions, allowed_answers=answers, temperature=0) == answers


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"json_schema": {}, "allowed_answers": ["a"]}, "not both"),
        ({"json_schema": "schema.json"}, "must be an object"),
        *(({"allowed_answers": bad}, "a list of one or more texts") for bad in ("yes", [], ["a", ""], [0, 1], 3)),
    ],
)
def test_bad_keywords_are_refused(model, keywords, cause):
    with pytest.raises(UserError, match=cause):
        model.chat("hi", **keywords)


def test_a_thought_that_the_template_opens_is_closed_in_the_prompt(tmp_path):
    model = xihe.load(import_family("qwen3", tmp_path).save_dir, device="cpu")
    template = model.tokenizer.format.template + "{{ '<think>\\n' if add_generation_prompt else '' }}"
    model.tokenizer = Tokenizer(model.tokenizer.definition, replace(model.tokenizer.format, template=template))
    conversation = model.conversation(allowed_answers=LABELS, seed=0)
    assert conversation.chat("hi") in LABELS
    ending = model.tokenizer.encode("assistant\n<think>\n\n</think>\n\n")
    assert conversation.last_reply.prompt[-len(ending) :] == ending


def test_a_cut_off_answer_is_reported_even_for_a_base_model(tuned):
    with pytest.warns(xihe.CutOffWarning, match="1 of 1 answer.* max_new_tokens"):
        xihe.load(tuned.save_dir, "Base").chat("a", json_schema=SCHEMA, max_new_tokens=2)
    with pytest.raises(UserError, match=r"1 answer.* cut off"):
        xihe.chat(save_dir=tuned.save_dir, prompt="a", json_schema=json.dumps(SCHEMA), max_new_tokens=2)


def test_a_failed_grammar_is_reported_everywhere(model, tuned, chats, failing_grammar, capsys):
    for way in (model.chat, lambda text, **how: model.generate([text], **how)):
        with pytest.warns(xihe.CutOffWarning, match="grammar failed"):
            way("hi", json_schema=SCHEMA)
    with pytest.raises(UserError, match="cut off"):
        xihe.chat(save_dir=tuned.save_dir, prompt="a", allowed_answers=LABELS)
    assert "grammar failed" in capsys.readouterr().err
    scores = xihe.eval_model(save_dir=tuned.save_dir, prompts=chats, allowed_answers=LABELS)
    assert scores["stop_rate"] == 0
    assert all("grammar failed" in str(answer["failures"]) for answer in scores["answers"])


def test_piped_lines_are_all_answered_before_a_cut_off_one_fails_the_command(tuned, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Count to three.\n/clear\n1+1=?\n"))
    with warnings.catch_warnings(action="error"), pytest.raises(UserError, match=r"^1 answer"):
        xihe.chat(save_dir=tuned.save_dir, allowed_answers=["One, two, three.", "2"], temperature=0, max_new_tokens=2)
    assert capsys.readouterr().out.endswith("\n2\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_files_are_read_as_people_save_them(tmp_path, encoding):
    def read(flag, name, text):
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
        return parse(AnswerFormat, [f"--{flag}", str(tmp_path / name)]).answer_format[flag]

    schema, as_list = {"enum": LABELS}, json.dumps(LABELS, ensure_ascii=False, indent=1)
    assert read("allowed_answers", "a.txt", "\n" + " \n\n".join(LABELS)) == LABELS
    assert read("allowed_answers", "a.json", as_list) == read("allowed_answers", "b.txt", as_list) == LABELS
    assert read("json_schema", "s.json", json.dumps(schema, ensure_ascii=False, indent=2)) == schema


@pytest.mark.parametrize(
    ("flag", "name", "text", "cause"),
    [
        ("json_schema", "s.json", '{\n"type": }', "s.json is not valid JSON.*line 2"),
        ("json_schema", "s.json", '{"type": "null", "type": "string"}', "appears twice"),
        ("json_schema", "s.json", "null", "must hold a JSON schema"),
        ("allowed_answers", "a.txt", " \n", "holds no answers"),
        ("allowed_answers", "a.json", '{"yes": 0}', "a list of texts"),
        ("allowed_answers", "a.json", "null", "a list of texts"),
        ("allowed_answers", "a.csv", "label\nyes", "one a line"),
        ("allowed_answers", "yes,no", None, "two or more answers between spaces"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, flag, name, text, cause):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        assert parse(AnswerFormat, [f"--{flag}", str(tmp_path / name)]).answer_format


def test_eval_allows_the_whole_files_answers_and_records_that(tuned, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", chat_rows([("1+1=?", label) for label in [*LABELS, "2"]]))
    common = {"save_dir": tuned.save_dir, "prompts": rows, "max_samples": 1}
    scores = xihe.eval_model(only_reference_answers=True, **common)
    assert [(one["answer"], one["right"]) for one in scores["answers"]] == [("2", False)]  # another row's
    assert scores["decoding"]["only_reference_answers"]
    scores = xihe.eval_model(allowed_answers=LABELS, report=tmp_path / "report.html", **common)
    assert scores["answers"][0]["answer"] in LABELS == scores["decoding"]["allowed_answers"]
    assert all(label in (tmp_path / "report.html").read_text(encoding="utf-8") for label in LABELS)
    scores = xihe.eval_model(json_schema=json.dumps(SCHEMA), **common)
    jsonschema.validate(json.loads(scores["answers"][0]["answer"]), scores["decoding"]["json_schema"])


def test_eval_refuses_a_constraint_that_it_would_not_use(tuned, chats, tmp_path):
    (questions := tmp_path / "questions.txt").write_text("Why?\n")
    with pytest.raises(UserError, match="Name the file with --prompts"):
        xihe.eval_model(chats, save_dir=tuned.save_dir, allowed_answers=LABELS)
    with pytest.raises(UserError, match="has no answers"):
        xihe.eval_model(prompts=questions, save_dir=tuned.save_dir, only_reference_answers=True)
