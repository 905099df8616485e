import json

import pytest

import prepare_identity
from xihe.base.errors import UserError
from xihe.data.layouts import parse_record
from xihe.data.reader import read_records


def prepare(path, **settings):
    prepare_identity.main(prepare_identity.Options(output_path=path, **settings))


def test_chats_carry_the_users_names_and_the_variant(tmp_path):
    prepare(tmp_path / "id.jsonl", variant="moe", repeat=3, model_name="小{明}", maker="Lab 7")
    chats = list(read_records(tmp_path / "id_moe.jsonl", parse_record))
    answers = " ".join(chat.turns[1].content for chat in chats)
    assert len(chats) == 3 * len(set(chats))
    assert "我是小{明}，由Lab 7训练" in answers and "mixture-of-experts" in answers
    assert "Xihe" not in answers and "dense" not in answers


def test_pairs_share_their_question_and_differ_in_their_answer(tmp_path):
    prepare(tmp_path / "id.jsonl", format="dpo")
    rows = [json.loads(line) for line in (tmp_path / "id_dense.jsonl").read_bytes().splitlines()]
    assert len(rows) > 30
    assert all(row["chosen"][0] == row["rejected"][0] and row["chosen"][1] != row["rejected"][1] for row in rows)


def test_only_its_own_file_is_written_over(tmp_path):
    prepare(tmp_path / "id.jsonl")
    prepare(tmp_path / "id_dense.jsonl", repeat=2)
    (path,) = tmp_path.iterdir()
    path.write_bytes(mine := path.read_bytes() + b'{"text": "mine"}\n')
    with pytest.raises(UserError, match="did not write"):
        prepare(tmp_path / "id.jsonl")
    assert path.read_bytes() == mine
