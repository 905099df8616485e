"""From preference files to pairs."""

import pytest

from tests.support import chat_rows, write_rows
from xihe.base.errors import UserError
from xihe.data.records import as_messages
from xihe.dataset import load_data

Q = {"role": "user", "content": "Q"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))


def load(tmp_path, tokenizer, rows, max_seq_len=64, **settings):
    return load_data([write_rows(tmp_path / "pairs.jsonl", rows)], tokenizer, max_seq_len, "pair", **settings)


def shown(sample, tokenizer):
    tokens, is_target = sample
    return tuple(tokenizer.decode(tokens[part].tolist(), show_control=True) for part in (~is_target, is_target))


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {"chosen": [{"content": "Q"}, {"content": "good"}], "rejected": [{"content": "Q"}, {"content": "bad"}]},
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"Question": "Q", "Chosen": "good", "Rejected": "bad", "system": ""},
        {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Q", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]},
        {"prompt": [Q], "chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
        {"instruction": "Q", "output": ["good", "middling", "bad"], "history": []},
        {"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_every_layout_gives_the_same_pair(tmp_path, tokenizer, row):
    pairs, prompt = load(tmp_path, tokenizer, [row]), "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert shown(pairs.chosen[0], tokenizer) == (prompt, "good<|im_end|>")
    assert shown(pairs.rejected[0], tokenizer) == (prompt, "bad<|im_end|>")


def test_only_the_last_reply_is_scored_and_with_its_whole_context(tmp_path, tokenizer):
    before = [*as_messages("First", "A"), Q]
    row = {"system": "S", "chosen": [*before, GOOD | {"content": "\nB"}], "rejected": [*before, BAD | {"content": "C"}]}
    pairs = load(tmp_path, tokenizer, [row])
    context, target = shown(pairs.chosen[0], tokenizer)
    assert context.startswith("<|im_start|>system\nS") and "First" in context and "assistant\nA<|im_end|>" in context
    assert (target, shown(pairs.rejected[0], tokenizer)[1]) == ("\nB<|im_end|>", "C<|im_end|>")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": [Q, GOOD], "rejected": as_messages("Other", "bad")}, "differ before their last answer"),
        ({"chosen": [Q, GOOD, Q, GOOD], "rejected": [Q, BAD, Q, BAD]}, "differ before their last answer"),
        ({"chosen": [Q, GOOD, Q], "rejected": [Q, BAD, Q]}, "must end with a question and its answer"),
        ({"prompt": "Q", "chosen": "good"}, '"rejected" must be text, but is missing'),
        ({"chosen": "good", "rejected": "bad"}, "no user turn"),
        ({"instruction": "Q", "output": ["good"]}, "two or more answers"),
        ({"messages": [Q, BAD], "label": False}, "unpaired"),
        ({"prompt": "Q", "completion": "good", "label": True}, "unpaired"),
    ],
)
def test_a_bad_pair_is_an_error_by_line(tmp_path, tokenizer, row, cause):
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        load(tmp_path, tokenizer, [{"chosen": [Q, GOOD], "rejected": [Q, BAD]}, row])


def test_identical_sides_and_answers_that_do_not_fit_are_dropped_and_counted(tmp_path, tokenizer):
    sides = [("Q", "a", "b"), ("Q", "same", "same"), ("Q " * 99, "a", "b"), ("Q", "a", "b " * 99), ("R", "c", "d")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in sides]
    pairs = load(tmp_path, tokenizer, rows)
    assert pairs.summary().items() >= {"rows": 5, "samples": 2, "dropped": 3, "too_long": 2, "identical": 1}.items()
    assert tokenizer.decode(pairs.batch([1, 0]).targets.tolist()) == "cadb"
    with pytest.raises(UserError, match="2 pairs exceed --max_seq_len 64 and 1 have identical"):
        load(tmp_path, tokenizer, rows[1:4])


def test_swapping_the_sides_changes_the_fingerprint(tmp_path, tokenizer):
    rows = [{"prompt": "Q", "chosen": a, "rejected": b} for a, b in ("xy", "yx")]
    assert len({load(tmp_path, tokenizer, [row]).summary()["fingerprint"] for row in rows}) == 2


def test_chats_and_pairs_are_not_taken_for_each_other(tmp_path, tokenizer):
    with pytest.raises(UserError, match=r"holds chats .* but preference pairs"):
        load(tmp_path, tokenizer, chat_rows([("Q", "A")]))
    with pytest.raises(UserError, match=r"holds preference pairs \(for dpo.py\)"):
        load_data(
            [write_rows(tmp_path / "p.jsonl", [{"chosen": [Q, GOOD], "rejected": [Q, BAD]}])], tokenizer, 64, "chat"
        )


@pytest.mark.parametrize(
    ("name", "rows"),
    [("arc_openai_dpo_en.jsonl", 11), ("dpo_en_demo.json", 282), ("dpo_zh_demo.json", 276), ("oaast_rm_zh.json", 756)],
)
def test_every_row_of_the_real_files_is_read(real_data, tokenizer, name, rows):
    counts = load_data([str(real_data / "preference" / name)], tokenizer, 1024, "pair").summary()
    assert counts["rows"] == counts["samples"] + counts["dropped"] == rows


def test_the_real_unpaired_file_is_refused_by_name(real_data, tokenizer):
    with pytest.raises(UserError, match="unpaired"):
        load_data([str(real_data / "preference" / "kto_en_demo.json")], tokenizer, 1024, "pair")
