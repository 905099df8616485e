import json

import numpy as np
import pytest

import check_data
from tests.support import chat_rows, document_rows, write_rows
from xihe.base.errors import UserError
from xihe.base.flags import parse
from xihe.data import cache
from xihe.dataset import load_data, train_and_validation
from xihe.training.options import TrainOptions

LONG = "word " * 100


@pytest.fixture
def load(tmp_path, tokenizer):
    return lambda rows, length, **more: load_data([write_rows(tmp_path / "d.jsonl", rows)], tokenizer, length, **more)


@pytest.mark.parametrize("length", [1, 5, 12, 13, 14, 512])
def test_each_token_of_a_document_is_a_target_once(load, tokenizer, length):
    ids, end = tokenizer.encode("1234567890123"), tokenizer.end_of_text
    data = load([{"text": "1234567890123"}], length)
    batches = [data.batch([index]) for index in range(len(data))]
    assert [token for batch in batches for token in batch.input_ids.tolist()] == [end, *ids]
    assert [token for batch in batches for token in batch.targets.tolist()] == [*ids, end]
    assert max(batch.lengths[0] for batch in batches) == min(length, 14)


def test_a_batch_has_no_padding_and_each_target_follows_its_position(load, tokenizer):
    data = load(chat_rows([("a long question here", "12"), ("q", "3")]), 64)
    batch = data.batch([0, 1])
    assert tokenizer.decode(batch.input_ids.tolist(), show_control=True) == (
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n3"
        "<|im_start|>user\na long question here<|im_end|>\n<|im_start|>assistant\n12"
    )
    assert tokenizer.decode(batch.input_ids[batch.target_at].tolist()) == "\n3\n12"
    assert tokenizer.decode(batch.targets.tolist(), show_control=True) == "3<|im_end|>12<|im_end|>"
    assert data.num_targets([0, 1]) == 5


def test_long_chats_are_cut_or_dropped_and_counted_and_short_ones_all_stay(load, tokenizer):
    data = load(chat_rows([(LONG, "a"), ("q", LONG), ("q", "a")] * 10), 32)
    assert {key: data.summary()[key] for key in ("samples", "truncated", "dropped")} == {
        "samples": 20,
        "truncated": 10,
        "dropped": 10,
    }
    assert data.batch([0]).lengths == [32]
    assert tokenizer.special["<|im_end|>"] not in data.batch([0]).targets
    assert data.batch([1]).targets[-1] == tokenizer.special["<|im_end|>"]


def test_data_with_no_target_at_all_names_the_length_limit(load):
    with pytest.raises(UserError, match=r"within 32 tokens\. Raise --max_seq_len"):
        load(chat_rows([(LONG, "a")] * 3), 32)


def test_empty_text_is_dropped_and_counted(load):
    assert load([{"text": " \n"}, {"text": "x"}], 8).dropped == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (chat_rows([("q", "a")]), r"holds chats \(for full_sft.py\)"),
        ([{"text": "x"}, *chat_rows([("q", "a")])], "line 2: this row is chat"),
        ([], "holds no rows"),
    ],
)
def test_the_wrong_kind_of_data_is_refused(load, rows, message):
    with pytest.raises(UserError, match=message):
        load(rows, 32, kind="text")


def test_a_file_is_tokenized_once_and_again_only_when_it_changes(load, tokenizer, capsys):
    first = load([{"text": "once 1"}], 8)
    assert isinstance(first.files[0].tokens.base, np.memmap)
    load([{"text": "once 1"}], 2)
    assert capsys.readouterr().err.count("Tokenizing") == 1
    assert tokenizer.decode(load([{"text": "once 2"}], 8)[0][0]) == "once 2"


def test_a_cached_skip_does_not_hide_a_bad_row_later(load):
    rows = [{"text": "fine"}, {"txet": "typo"}]
    assert load(rows, 8, skip_bad_rows=True).summary()["skipped"] == 1
    with pytest.raises(UserError, match="line 2"):
        load(rows, 8)


def test_records_keep_their_order_across_chunks(load, tokenizer, monkeypatch):
    monkeypatch.setattr(cache, "_CHARS_PER_CHUNK", 300)
    rows = document_rows(31)
    data = load(rows, 64)
    assert [tokenizer.decode(data[index][0]) for index in range(len(data))] == [row["text"] for row in rows]


def test_branches_of_one_conversation_stay_on_one_side_of_the_split(tmp_path, tokenizer):
    path = write_rows(tmp_path / "c.jsonl", chat_rows([(f"q{n}", f"a{m}") for n in range(40) for m in range(3)]))
    sides = train_and_validation("chat", tokenizer, TrainOptions(data_path=[path], val_ratio=0.25))
    trained, held = ({tokenizer.decode(side[i][0]).split()[1] for i in range(len(side))} for side in sides)
    assert (len(trained), len(held), trained & held) == (30, 10, set())


def test_check_data_reports_counts_and_marks_the_targets(tmp_path, capsys):
    path = write_rows(tmp_path / "c.jsonl", chat_rows([("1", "23"), ("1", "23"), ("1", "4" * 40), (LONG, "5")]))
    check_data.main(parse(check_data.Options, [path, "--max_seq_len", "20", "--json", "--show", "1"]))
    output = capsys.readouterr()
    # A prompt is 9 tokens here. The short chats add 2 inputs and have 3 targets; the cut one has 20 - 8.
    expected = {"kind": "chat", "rows": 4, "samples": 3, "tokens": 42, "supervised_tokens": 18}
    assert json.loads(output.out).items() >= (expected | {"truncated": 1, "dropped": 1, "duplicates": 1}).items()
    assert "<|im_start|>user\n1<|im_end|>\n<|im_start|>assistant\n⟦23<|im_end|>⟧" in output.err
