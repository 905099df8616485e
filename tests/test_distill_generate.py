"""distill_generate.py, with a teacher that knows CHATS by heart."""

import json

import pytest
import torch
import transformers

import distill_generate
from tests.support import CHATS, chat_rows, random_model, save_model, write_rows
from xihe.base.errors import UserError
from xihe.convert.folder import export
from xihe.data.records import Turn, as_messages
from xihe.dataset import load_data
from xihe.hf import models
from xihe.hf.wrapper import HFModel
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding


@pytest.fixture
def ask(exported, tmp_path):
    data = write_rows(tmp_path / "questions.jsonl", chat_rows([(question, "?") for question, _ in CHATS * 2]))

    def ask(**settings):
        defaults = {"teacher_path": str(exported), "data_path": [data], "max_new_tokens": 32, "batch_size": 3}
        distill_generate.main(distill_generate.Options(output_path=ask.path, device="cpu", **defaults | settings))
        rows = [json.loads(line) for line in ask.path.read_text(encoding="utf-8").splitlines()]
        return sorted(tuple(turn["content"] for turn in row["messages"]) for row in rows)

    ask.path = tmp_path / "new" / "answers.jsonl"
    ask.teacher = str(exported)
    return ask


KNOWN = sorted((question, answer.strip()) for question, answer in CHATS)


def test_left_padded_rows_that_finish_apart_each_get_their_solo_reply(tmp_path):
    model = random_model(vocab_size=6400)
    export(model, save_model(model, tmp_path), tmp_path / "hf", "auto", "float32")
    foreign = HFModel(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"))
    prompts, greedy = (
        [ids.tolist() for ids in (torch.arange(20) * 9 + 50).split([3, 11, 6])],
        Decoding(temperature=0, max_new_tokens=9),
    )
    stop = [generate(model, prompts[1:2], greedy, [])[0].tokens[2]]
    solo = [generate(model, [prompt], greedy, stop)[0] for prompt in prompts]
    assert generate(foreign, prompts, greedy, stop) == solo and len({len(reply.tokens) for reply in solo}) > 1


def test_each_distinct_question_gets_the_teachers_answer_in_a_file_that_trains(ask, tokenizer):
    assert ask() == KNOWN
    assert len(load_data([str(ask.path)], tokenizer, 64, "chat")) == 8


def test_a_4_bit_teacher_answers_as_transformers_generates(ask, exported, tokenizer, monkeypatch):
    loaded, load = [], models.load_model
    monkeypatch.setattr(models, "load_model", lambda *settings: loaded.append(load(*settings)) or loaded[0])
    answered = ask(teacher_4bit=True)
    assert answered and loaded[0].is_loaded_in_4bit
    for question, answer in answered:
        prompt = torch.tensor([tokenizer.chat_prompt([Turn("user", question)])])
        output = loaded[0].generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=32)
        assert tokenizer.decode(output[0, prompt.size(1) :].tolist()).strip() == answer.replace("\ufffd", "").strip()


def test_a_rerun_continues_and_asks_nothing_twice(ask, capsys):
    assert len(ask(max_samples=5)) == 5
    ask.path.write_bytes(ask.path.read_bytes()[:-9])  # killed while writing, before the row was noted
    notes = ask.path.with_name(".answers.jsonl.done")
    notes.write_text("".join(notes.read_text().splitlines(keepends=True)[:-1]))
    assert ask() == KNOWN
    assert "Asking 4 questions; 4 were asked before" in capsys.readouterr().err
    ask.path.write_bytes(b"\xef\xbb\xbf" + ask.path.read_bytes().replace(b"\n", b"\r\n").strip())  # saved by an editor
    distill_generate.main(
        distill_generate.Options(
            output_path=ask.path, teacher_path=ask.teacher, data_path=[str(ask.path.parent.parent)]
        )
    )
    assert "Asking" not in capsys.readouterr().err


def test_cut_off_answers_are_counted_kept_out_and_tried_again_only_with_more_room(ask, capsys):
    short = ask(max_new_tokens=4)
    assert set(short) < set(KNOWN) and f"{8 - len(short)} cut off" in capsys.readouterr().out
    assert ask(max_new_tokens=4) == short and "Asking" not in capsys.readouterr().err
    assert ask() == KNOWN


def test_a_row_that_the_user_removed_stays_removed_until_the_file_is(ask):
    ask()
    ask.path.write_bytes(ask.path.read_bytes().partition(b"\n")[2])
    assert len(ask()) == 7
    ask.path.unlink()
    assert ask() == KNOWN


def test_a_table_of_questions_alone_is_answered(ask, tmp_path):
    (tmp_path / "asked.csv").write_text("Question\n1+1=?\n")
    assert ask(data_path=[str(tmp_path / "asked.csv")]) == [("1+1=?", "2")]


def test_a_text_file_of_questions_and_instructions_is_answered(ask, tmp_path):
    (tmp_path / "asked.txt").write_text("Say hello.\n\nCount to three.\n1+1=?\n")
    assert [question for question, _ in ask(data_path=[str(tmp_path / "asked.txt")])] == [
        "1+1=?",
        "Count to three.",
        "Say hello.",
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("corpus.jsonl", '{"text": "The pump hums."}'),
        ("corpus.csv", "text\nThe pump hums."),
        ("manual.txt", "Prime the pump before use. Never\nrun it dry. Why not? It would\noverheat.\n"),
        ("manual.md", "# 水泵\n\n水泵每运行五百小时换油。换油前先停机。\n"),
    ],
)
def test_documents_are_refused(ask, tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match="holds documents, not questions"):
        ask(data_path=[str(tmp_path / name)], skip_bad_rows=True)
    assert not ask.path.exists()


def test_lines_that_look_like_prose_are_asked_once_they_are_named(tmp_path, tokenizer):
    (path := tmp_path / "asked.txt").write_text("Say hello. Be brief.\nCount. Stop at three.\n")
    options = distill_generate.Options(data_path=[str(path)], teacher_path="any", question_fields="text")
    assert [chat.origin for _, chat in distill_generate.questions(options, tokenizer)] == path.read_text().splitlines()


def test_a_text_column_is_asked_once_it_is_named_and_the_others_are_named_once(ask, tmp_path, capsys):
    (tmp_path / "asked.csv").write_text("text,topic\n1+1=?,sums\n")
    assert ask(data_path=[str(tmp_path / "asked.csv")], question_fields="text") == [("1+1=?", "2")]
    assert capsys.readouterr().err.count("not using the field(s) topic") == 1


def test_empty_answers_and_questions_too_long_are_counted(ask, monkeypatch):
    with pytest.raises(UserError, match="8 too long for the teacher"):
        ask(max_new_tokens=95)
    monkeypatch.setattr("xihe.data.tokenizer.Tokenizer.stream", lambda *_: " ")
    with pytest.raises(UserError, match="8 empty"):
        ask()


def test_the_context_of_a_longer_chat_is_kept(ask, tmp_path, monkeypatch):
    prompts, steps = [], distill_generate.as_they_finish

    def answer_the_last_question(batch, rows, *settings):  # the teacher knows no longer chats
        prompts.append(prompt := rows[0].reply.prompt)
        rows[0].reply.prompt = prompt[[at for at, token in enumerate(prompt) if token == 1][-2] :]
        return steps(batch, rows, *settings)

    monkeypatch.setattr(distill_generate, "as_they_finish", answer_the_last_question)
    row = {"system": "S", "messages": [*as_messages("First", "Earlier"), *as_messages("1+1=?", "Old")]}
    row["messages"][1]["loss"] = False
    ((*context, answer),) = ask(data_path=[write_rows(tmp_path / "long.jsonl", [row])])
    assert context == ["S", "First", "Earlier", "1+1=?"] and answer == "2"
    assert prompts[0].count(1) == 5  # four turns and the answer's header
    assert [turn.get("weight") for turn in json.loads(ask.path.read_bytes())["messages"]] == [None, None, 0, None, None]


@pytest.mark.parametrize("content", [b'{"messages": []}\n', b'{"teacher": "Other"}\n', b"my notes"])
def test_a_file_that_this_teacher_did_not_write_is_left_alone(ask, content):
    ask.path.parent.mkdir()
    ask.path.write_bytes(content)
    with pytest.raises(UserError, match=r"line 1: .*a new file"):
        ask()
    assert ask.path.read_bytes() == content
