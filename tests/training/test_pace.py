"""--minutes, on a clock that moves only when the tests' updates and validations say so."""

import re
import shutil
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import xihe
from tests.objectives.test_grpo import REWARDS, stopping_model
from tests.support import (
    TINY,
    as_flags,
    assert_same_weights,
    column,
    interrupted,
    record,
    run,
    save_model,
    script,
    weights_of,
    write_rows,
)
from xihe.base import clock
from xihe.base.errors import UserError
from xihe.store.checkpoint import Checkpoint
from xihe.store.runs import SampleLog
from xihe.training import loop
from xihe.training.updates import DatasetUpdates


@pytest.fixture
def machine(monkeypatch):
    """`now` counts from the command's start. `update` gives an update's seconds at that time."""
    made, train_step, validate = (
        SimpleNamespace(now=0.0, update=lambda now: 1.0),
        loop.train_step,
        DatasetUpdates.validate,
    )

    def timed_step(*arguments):
        made.now += made.update(made.now)
        return train_step(*arguments)

    def timed_validation(*arguments):
        made.now += 2
        return validate(*arguments)

    monkeypatch.setattr(clock, "command_seconds", lambda: made.now)
    monkeypatch.setattr(loop, "train_step", timed_step)
    monkeypatch.setattr(DatasetUpdates, "validate", timed_validation)
    return made


@pytest.fixture
def tune(tuned, chats, tmp_path):
    def tune(folder="out", command="full_sft", data=chats, **flags):
        if not (tmp_path / folder).exists():
            shutil.copytree(tuned.save_dir, tmp_path / folder)
        flags = {"batch_size": 2, "log_interval": 1, "device": "cpu"} | flags
        return getattr(xihe, command)(data, save_dir=tmp_path / folder, **flags)

    return tune


@pytest.mark.parametrize("command", ["full_sft", "lora_sft"])
def test_a_steady_run_ends_on_time_and_equals_the_flag_that_it_printed(machine, tune, capsys, command):
    machine.now = 20  # on reading the data
    timed = tune("a", command, minutes=1, dropout=0.1)
    assert 57 <= machine.now <= 60
    (steps,) = re.findall(r"--max_steps (\d+)", capsys.readouterr().err)
    counted = tune("b", command, max_steps=int(steps), dropout=0.1)
    weights = [stored.get("weights", stored) for stored in (weights_of(timed.target), weights_of(counted.target))]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("later", [0.5, 1.3, 3.0])
def test_a_run_ends_on_time_with_its_whole_schedule_when_the_speed_changes(machine, tune, chats, later, workers):
    machine.update = lambda now: 1.0 if now < 40 else later
    result = tune(minutes=2, num_workers=workers, val_path=chats, eval_interval=20)
    assert machine.now == pytest.approx(120, rel=0.05)
    assert (record(result.target)["status"], record(result.target)["steps"]) == ("finished", result.steps)
    rates = column(result.target, "lr")
    falling = rates[rates.index(max(rates)) :]
    assert len(rates) == result.steps and all(0 <= a - b < 0.2 * falling[0] for a, b in pairwise(falling))
    assert 0 < falling[-1] < 0.1 * falling[0] and "val_loss" in result.metrics


@pytest.mark.parametrize("later", [1.0, 2.0], ids=["as planned", "after a revision"])
def test_a_timed_run_resumes_exactly_and_takes_only_the_time_that_was_left(machine, tune, later):
    machine.update = lambda now: 1.0 if now < 10 else later
    unbroken, whole = tune("a", minutes=1), machine.now
    machine.now = 0
    with interrupted(25):
        tune("b", minutes=1)
    before, machine.now, machine.update = machine.now, 0, lambda now: later
    assert_same_weights(unbroken.target, tune("b", minutes=1).target)
    assert before + machine.now == whole


def test_an_interrupted_run_is_not_resumed_with_another_time(machine, tune):
    with interrupted(2):
        tune()
    with pytest.raises(UserError, match=r"--minutes: was None, is now 1\.0"):
        tune(minutes=1)


@pytest.mark.parametrize(("limit", "steps"), [({"epochs": 1}, 4), ({"max_steps": 7}, 7), ({"max_steps": 900}, 57)])
def test_a_length_that_is_given_is_a_limit(machine, tune, limit, steps):
    assert tune(minutes=1, **limit).steps == steps


def test_many_epochs_are_named(machine, tune, capsys):
    tune(minutes=0.5)
    assert "That is 7 epochs" in capsys.readouterr().err


def test_a_time_that_is_already_spent_is_refused_and_changes_nothing(machine, tune, tuned, tmp_path):
    machine.now = 70
    with pytest.raises(UserError, match="leaves no time to train: 72 s are spent"):
        tune(minutes=1)
    assert_same_weights(tuned, Checkpoint(tmp_path / "out", tuned.name, tuned.role))


def test_dpo_never_trains_on_a_pair_that_its_reference_has_not_scored(machine, tune, tmp_path):
    rows = [{"prompt": f"Is {n} a number?", "chosen": "Yes", "rejected": "No, it is not."} for n in range(200)]
    machine.update = lambda now: 1.0 if now < 3 else 0.1
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    result = tune(command="dpo", data=data, minutes=0.5, learning_rate=1e-12)
    assert 21 < result.steps < 100
    assert column(result.target, "chosen_reward") == pytest.approx([0] * result.steps, abs=1e-4)


def test_the_trial_of_grpo_leaves_no_samples_and_changes_no_result(machine, tmp_path):
    (rewards := tmp_path / "rewards.py").write_text(REWARDS)
    data = write_rows(tmp_path / "q.jsonl", [{"prompt": f"Question {n}"} for n in range(12)])
    flags = {"reward": f"{rewards}:short", "batch_size": 2, "max_new_tokens": 8, "device": "cpu"}
    for name in "ab":
        save_model(stopping_model(), tmp_path / name)
    timed = xihe.grpo(data, save_dir=tmp_path / "a", minutes=0.15, **flags)
    counted = xihe.grpo(data, save_dir=tmp_path / "b", max_steps=7, **flags)
    assert_same_weights(timed.target, counted.target)
    assert SampleLog(timed.target.run_dir).read() == SampleLog(counted.target.run_dir).read()


def test_two_ranks_agree_on_the_length(tmp_path, documents):
    flags = TINY | {"model_name": "Tiny", "save_dir": tmp_path, "minutes": 10, "max_steps": 9, "device": "cpu"}
    printed = run(script("pretrain.py", documents, *as_flags(flags), ranks=2)).stderr
    assert "All 9 updates fit in --minutes 10" in printed
    assert record(Checkpoint(tmp_path, "Tiny", "Base"))["status"] == "finished"
