import shutil
from contextlib import nullcontext

import pytest

import quickstart
import xihe
from tests.store.mishaps import files_in
from tests.support import CHATS, chat_rows, column, interrupted, train, write_rows
from xihe.base import cli
from xihe.base.errors import UserError
from xihe.store.find import find_role
from xihe.training.divergence import Diverged, Divergence
from xihe.training.plan import Plan

PAIRS = [{"prompt": f"{n}?", "chosen": "好，水" * (1 + n % 5), "rejected": f"no {n}" * (1 + n % 7)} for n in range(24)]


@pytest.fixture
def out(tuned, tmp_path):
    return shutil.copytree(tuned.save_dir, tmp_path / "out")


@pytest.mark.parametrize(
    "flags",
    [{"max_steps": 1}, {"max_steps": 4, "save_interval": 1}, {"max_steps": 900, "val_ratio": 0.2, "eval_interval": 9}],
    ids=["one update", "saving each update", "validating"],
)
def test_pretraining_that_blew_up_changes_no_file_and_names_the_rate(tmp_path, documents, flags):
    train(tmp_path, documents, max_steps=2)
    before = files_in(tmp_path)
    message = r"blew up at a learning rate of 1: .* after \d\d? update.*Base.pth is unchanged.\n.*--learning_rate"
    with pytest.raises(UserError, match=message):
        train(tmp_path, documents, learning_rate=1, warmup_ratio=0, **flags)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("stage", ["cpt", "full_sft", "lora_sft", "distillation", "dpo", "peft_sft", "trl_dpo"])
def test_every_stage_that_blew_up_keeps_its_earlier_result(out, tuned, exported, documents, chats, stage):
    data = write_rows(out / "pairs.jsonl", PAIRS) if "dpo" in stage else documents if stage == "cpt" else chats
    flags = {"save_dir": out, "batch_size": 2, "device": "cpu"}
    flags |= {"model_path": exported} if stage in ("peft_sft", "trl_dpo") else {}
    flags |= {"teacher_name": tuned.name} if stage == "distillation" else {}
    getattr(xihe, stage)(data, max_steps=1, **flags)
    before = files_in(out)
    with pytest.raises(UserError, match="blew up at a learning rate of 1: the loss on the same"):
        getattr(xihe, stage)(data, max_steps=12, learning_rate=1, **flags)
    assert files_in(out) == before


def test_a_late_blow_up_leaves_the_last_good_save_also_in_a_resumed_run(tmp_path, documents, monkeypatch):
    flags = {"max_steps": 12, "save_interval": 4}
    with interrupted(4):
        train(tmp_path, documents, **flags)
    good = (path := find_role(tmp_path, None, None).weights_path).read_bytes()
    monkeypatch.setattr(Plan, "learning_rate", lambda _, step: 1e-3 if step < 6 else 0.2)
    with pytest.raises(UserError, match=r"Base\.pth is its last save before that.\n.*--restart"):
        train(tmp_path, documents, **flags)
    assert path.read_bytes() == good


def test_a_resumed_run_is_held_to_its_starting_weights_not_to_those_that_it_resumes(tmp_path, documents, monkeypatch):
    flags = {"max_steps": 12, "learning_rate": 1, "embedding_init": "random"}
    with monkeypatch.context() as patch, interrupted(6):
        patch.setattr(Divergence, "check", lambda *_: None)  # as in the released code, which saved such a run
        train(tmp_path, documents, **flags)
    with pytest.raises(UserError, match=r"rose from 8\.\d\d to"):
        train(tmp_path, documents, **flags)


@pytest.mark.parametrize(("peak", "end", "stops"), [(6.0, 2.5, True), (6.0, 1.5, False), (4.0, 2.5, False)])
def test_a_spike_must_heal_to_near_the_start(peak, end, stops):
    divergence = Divergence(lambda: end, start=0.6)
    for loss in (0.6, peak, end, end, end):
        divergence.add(loss)
    divergence.check(is_stopping=True, is_finished=False)  # it may yet heal
    with pytest.raises(Diverged) if stops else nullcontext():
        divergence.check(is_stopping=False, is_finished=True)


def test_a_spike_that_heals_is_a_result(tmp_path, documents):
    rough = {"learning_rate": 2e-2, "embedding_lr_scale": 15, "embedding_init": "random"}
    losses = column(train(tmp_path, documents, epochs=3, weight_decay=0.1, embedding_decay=0, **rough), "loss")
    assert max(losses) > 2 * losses[0] > 4 * losses[-1]


@pytest.mark.parametrize("stage", ["full_sft", "bitfit_sft"])
def test_batches_of_one_that_are_known_by_heart_or_wholly_new_are_no_blow_up(out, stage):
    new = [(f"q{n}", word) for n, word in enumerate(["是", "否", "A", "B", "cat", "水", "42", "紫"])]
    data, spreads = write_rows(out / "mixed.jsonl", chat_rows(CHATS + new)), []
    for seed in range(6):
        flags = {"batch_size": 1, "log_interval": 1, "seed": seed, "max_steps": 2 + 3 * seed, "device": "cpu"}
        names = {"save_as": "Mixed"} if stage == "full_sft" else {}
        losses = column(getattr(xihe, stage)(data, save_dir=out, init_from="Instruct", **flags, **names).target, "loss")
        spreads.append(max(losses) - losses[0])
    assert max(spreads) > 10


def test_dpo_on_contradictory_pairs_one_at_a_time_is_no_blow_up(out):
    flipped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS]
    flags = {"batch_size": 1, "log_interval": 1, "learning_rate": 2e-4, "beta": 1, "val_ratio": 0, "device": "cpu"}
    result = xihe.dpo(write_rows(out / "pairs.jsonl", PAIRS + flipped), save_dir=out, **flags)
    assert max(column(result.target, "loss")) > 5 and result.steps == 48


def test_a_command_without_the_flag_is_not_told_to_use_it(tmp_path, documents, monkeypatch):
    monkeypatch.setattr("sys.argv", ["quickstart.py"])
    monkeypatch.setattr(cli, "_use_utf8", lambda: None)
    monkeypatch.setattr(cli, "keep_freed_memory", lambda: None)
    with pytest.raises(SystemExit, match="blew up at a learning rate of 1") as raised:
        cli.run(lambda _: train(tmp_path, documents, learning_rate=1), quickstart.Options)
    assert "--" not in str(raised.value)
