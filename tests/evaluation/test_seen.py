"""Whether evaluation rows were in the training data."""

import shutil
from pathlib import Path

import pytest

import cpt
import dpo
import full_sft
import xihe
from tests.support import CHATS, chat_rows, document_rows, interrupted, train, train_adapter, write_rows
from xihe.base.files import read_json, write_json
from xihe.store.artifact import Description

ROWS = document_rows(20, longest=40)
GENERAL, DOMAIN, UNSEEN = ROWS[:3], ROWS[3:8], ROWS[8:]
PAIRS = [{"prompt": question, "chosen": answer, "rejected": f"No {answer}"} for question, answer in CHATS]


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("xihe.training.report.plot_losses", lambda *_: None)


def stage(script, folder, rows, **settings):
    """Train, and remove the data."""
    path = write_rows(folder / "train.jsonl", rows)
    script.main(script.Options(save_dir=folder, data_path=[path], max_steps=2, device="cpu", **settings))
    Path(path).unlink()


@pytest.fixture
def base(tmp_path):
    return train(tmp_path, write_rows(tmp_path / "train.jsonl", GENERAL), max_seq_len=8, max_steps=1)


@pytest.fixture
def overlap(tmp_path, evaluate):
    def call(rows, models, *flags):
        found = evaluate(tmp_path, write_rows(tmp_path / "test.jsonl", rows), "--compare", models, *flags)["results"]
        return [f"{r['in_training_at_least']}+" if r["in_training"] is None else r["in_training"] for r in found]

    return call


def test_every_earlier_stage_counts_at_any_length_even_once_it_is_replaced(base, tmp_path, overlap):
    stage(cpt, tmp_path, DOMAIN, max_seq_len=16)
    stage(full_sft, tmp_path, chat_rows(CHATS[:2]), init_from="CPT")
    for length in (5, 64):
        assert overlap(ROWS, "Base,CPT,Instruct", "--max_seq_len", length) == [3, 8, 8]
    assert overlap(chat_rows(CHATS), "Base,CPT,Instruct", "--max_seq_len", 64) == [0, 0, 2]
    train(tmp_path, write_rows(tmp_path / "train.jsonl", UNSEEN), max_steps=1)
    shutil.rmtree(tmp_path / "replaced")
    assert overlap(ROWS, "Base,Instruct") == [12, 8]


def test_held_out_rows_do_not_count(base, tmp_path, overlap):
    stage(cpt, tmp_path, UNSEEN, val_ratio=0.25)
    assert overlap(UNSEEN, "CPT,CPT-best") == [9, 9]
    stage(cpt, tmp_path, DOMAIN, val_path=[write_rows(tmp_path / "v.jsonl", UNSEEN)])
    assert overlap(UNSEEN, "CPT") == [0]


def test_a_role_trained_onto_itself_and_resumed_keeps_its_past(base, tmp_path, overlap):
    with interrupted(step=1):
        stage(cpt, tmp_path, DOMAIN, save_as="Base")
    stage(cpt, tmp_path, DOMAIN, save_as="Base")
    assert overlap(ROWS, "Base") == [8]


def test_adapters_and_what_they_are_merged_into(base, tmp_path, overlap):
    stage(full_sft, tmp_path, chat_rows(CHATS[:1]))
    adapter = train_adapter(tmp_path, write_rows(tmp_path / "a.jsonl", chat_rows(CHATS[1:3])), "lora")
    merged = adapter.merged()
    weights, description = merged.state_dict(), Description(merged.config, adapter.tokenizer(), adapter.facts())
    xihe.convert_model(save_dir=tmp_path, peft_method="lora", save_as="Merged")
    base.as_role("Foreign").store(weights, description)
    stage(dpo, tmp_path, PAIRS[3:7], peft_method="lora")
    for rows in (chat_rows(CHATS), PAIRS, [{"prompt": question} for question, _ in CHATS]):
        found = overlap(rows, "Instruct,LoRA-Default,Merged,DPO,Foreign", "--max_new_tokens", 1)
        assert found == [1, 3, 3, 7, "0+"]
    quiz = [{"question": question, "A": "Yes", "B": "No", "answer": "A"} for question, _ in CHATS]
    assert overlap(quiz, "Base,DPO", "--max_seq_len", 64) == ["0+", "7+"]
    shutil.rmtree(adapter.run_dir)
    assert overlap(PAIRS, "LoRA-Default") == ["1+"]


@pytest.mark.parametrize("harm", ["missing", "cut", "newer"])
def test_a_stage_without_hashes_makes_the_count_unknown(base, tmp_path, overlap, harm):
    seen = base.run_dir / "seen"
    if harm == "missing":
        shutil.rmtree(seen)
    elif harm == "cut":
        (seen / "0.npy").write_bytes((seen / "0.npy").read_bytes()[:-4])
    else:
        write_json(seen / "index.json", read_json(seen / "index.json") | {"format_version": 2})
    stage(cpt, tmp_path, DOMAIN)
    assert overlap(ROWS, "Base,CPT") == ["0+", "5+"]
