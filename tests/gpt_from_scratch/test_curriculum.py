import re
from collections import Counter

import pytest

from gpt_from_scratch import build_curriculum, build_math_drill, filter_dataset
from gpt_from_scratch.chats import read_chats
from gpt_from_scratch.flags import DataFlags
from tests.support import chat_rows, write_rows
from xihe.base.errors import UserError

FINE = "这是一个足够长的正常回答。"
PAIRS = [
    ("介绍一下长城", FINE),
    ("你是ChatGPT吗？", FINE),
    ("你是ChatGPT吗？", FINE),
    ("长文", FINE * 20),
    ("拒答", "很抱歉，我无法回答这个问题。"),
    ("身份", "I was made by openai, you know."),
    ("短", "好。"),
]


@pytest.fixture
def files(tmp_path):
    return {"data_path": [write_rows(tmp_path / "in.jsonl", chat_rows(PAIRS))], "output_path": tmp_path / "out.jsonl"}


def questions(path):
    return [chat.origin for chat in read_chats(DataFlags(data_path=[str(path)]), with_held_back=True)]


def test_the_filter_counts_each_reason(files, capsys):
    filter_dataset.main(filter_dataset.Options(**files))
    counts = dict(line.removeprefix("dropped, ").split(": ") for line in capsys.readouterr().out.splitlines())
    ones = dict.fromkeys(["refusal", "identity", "short answer", "duplicate"], "1")
    assert counts == ones | {"live information": "0", "kept": "3"}
    assert questions(files["output_path"]) == ["介绍一下长城", "你是ChatGPT吗？", "长文"]


def test_the_phrases_can_be_replaced_and_the_earlier_output_is_kept(files, tmp_path):
    filter_dataset.main(filter_dataset.Options(**files))
    (phrases := tmp_path / "mine.json").write_text('{"dull": ["正常"]}', encoding="utf-8")
    filter_dataset.main(filter_dataset.Options(**files, phrases=phrases))
    assert questions(files["output_path"]) == ["拒答", "身份"]
    assert [len(questions(path)) for path in tmp_path.glob(".replaced/*/out.jsonl")] == [3]


@pytest.mark.parametrize("text", ["{", '["a"]', '{"a": "b"}', '{"a": [""]}'])
def test_a_bad_phrase_file_is_explained(files, tmp_path, text):
    (phrases := tmp_path / "mine.json").write_text(text)
    with pytest.raises(UserError, match="It should look like"):
        filter_dataset.main(filter_dataset.Options(**files, phrases=phrases))


def test_the_curriculum_mixes_its_four_parts(files, tmp_path):
    seeds = write_rows(tmp_path / "seeds.jsonl", chat_rows([("种子", "好")]))
    build_curriculum.main(build_curriculum.Options(**files, seeds=seeds, seed_repeat=5, topic_repeat=2, max_math=7))
    kinds = Counter("sum" if "等于" in question else question for question in questions(files["output_path"]))
    assert kinds == {"种子": 5, "sum": 7, "介绍一下长城": 2, "你是ChatGPT吗？": 1}


def test_held_back_sums_are_in_no_training_file_in_either_order(files, tmp_path):
    build_curriculum.main(build_curriculum.Options(**files, seed_repeat=1))
    build_math_drill.main(build_math_drill.Options(output_path=tmp_path / "drill.jsonl", max_number=29, repeat=2))
    curriculum, drill, held_back = (
        [
            tuple(found.groups())
            for question in questions(tmp_path / name)
            if (found := re.match(r"(\d+)加(\d+)", question))
        ]
        for name in ("out.jsonl", "drill.jsonl", "drill_held_back.jsonl")
    )
    assert curriculum and 60 < len(held_back) < 120 and len(drill) == 2 * (900 - len(held_back))
    assert not {*held_back, *(pair[::-1] for pair in held_back)} & {*curriculum, *drill}


def test_the_arithmetic_is_right(files):
    build_curriculum.main(build_curriculum.Options(**files, seed_repeat=0, max_topic=0, max_general=0))
    for chat in read_chats(DataFlags(data_path=[str(files["output_path"])])):
        a, b, result = map(int, re.findall(r"\d+", chat.turns[1].content))
        assert result == {"加": a + b, "减": a - b, "乘": a * b}[re.search("[加减乘]", chat.origin)[0]]


def test_held_back_sums_stay_out_when_their_whole_folder_is_named(tmp_path):
    build_math_drill.main(build_math_drill.Options(output_path=tmp_path / "drill.jsonl", max_number=19))
    folder, drill = (DataFlags(data_path=[str(path)]) for path in (tmp_path, tmp_path / "drill.jsonl"))
    assert read_chats(folder) == read_chats(drill)
    assert len(read_chats(folder, with_held_back=True)) == 400
