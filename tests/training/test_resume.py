import errno
import signal
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest

import full_sft
from tests.support import (
    MOE,
    TINY,
    as_flags,
    assert_same_weights,
    document_rows,
    environment,
    interrupted,
    run,
    script,
    train,
    write_rows,
)
from xihe.base.errors import UserError
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_role
from xihe.store.runs import read_metrics, read_record
from xihe.training import loop
from xihe.training.saver import Saver

# 4 updates an epoch, the last of them short.
SETTINGS = {
    "accumulation_steps": 3,
    "epochs": 3,
    "dropout": 0.1,
    "log_interval": 6,
    "val_ratio": 0.1,
    "eval_interval": 9,
}


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert_same_weights(first.as_role(f"{first.role}-best"), second.as_role(f"{second.role}-best"))
    logs = [[row | {"tokens_per_second": 0} for row in read_metrics(done.run_dir)] for done in (first, second)]
    assert logs[0] == logs[1]


@pytest.mark.parametrize(
    "stop",
    [{"step": 5}, {"step": 4}, {"step": 6, "halfway": True}, {"step": 11, "number": signal.SIGTERM}],
    ids=["mid-epoch", "end of an epoch", "mid-update", "SIGTERM"],
)
@pytest.mark.parametrize("kind", [{}, MOE | {"num_experts_per_topk": 3}], ids=["dense", "moe"])
def test_an_interrupted_run_resumes_exactly(tmp_path, documents, capsys, stop, kind):
    unbroken = train(tmp_path / "a", documents, **SETTINGS, **kind)
    with interrupted(**stop):
        train(tmp_path / "b", documents, **SETTINGS, **kind)
    assert find_role(tmp_path / "b", None, "Base").weights_path.exists()
    assert_same_run(unbroken, train(tmp_path / "b", documents, **SETTINGS, **kind))
    assert f"Resuming Tiny-Base after step {stop['step'] - stop.get('halfway', 0)}" in capsys.readouterr().err
    assert not (tmp_path / "b" / "replaced").exists()


@contextmanager
def running(command, checkpoint, logged):
    """A training process, once it has logged so many lines."""
    with subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL) as process:
        try:
            while len(read_metrics(checkpoint.run_dir)) < logged:
                assert process.poll() is None
                time.sleep(0.01)
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGKILL), (2, signal.SIGTERM)], ids=["kill -9", "two ranks"])
def test_a_stopped_process_run_again_gives_bit_identical_weights(tmp_path, documents, ranks, number):
    flags = TINY | SETTINGS | {"model_name": "Tiny", "batch_size": 2, "max_steps": 60, "save_interval": 15}
    flags |= {"eval_interval": 60, "device": "cpu"}
    unbroken, broken = (Checkpoint(tmp_path / name, "Tiny", "Base") for name in "ab")
    first, second = (
        script("pretrain.py", documents, *as_flags(flags | {"save_dir": tmp_path / name}), ranks=ranks) for name in "ab"
    )
    run(first)
    with running(second, broken, logged=6) as process:
        process.send_signal(number)
        assert process.wait() != 0
    assert "Resuming" in run(second).stderr
    assert_same_run(unbroken, broken)


def test_other_settings_or_data_stop_the_resume_and_name_restart(tmp_path, documents):
    with interrupted(2):
        train(tmp_path, documents)
    with pytest.raises(UserError, match=r"--learning_rate: was 0.002, is now 0.001\n.*--restart"):
        train(tmp_path, documents, learning_rate=1e-3)
    with pytest.raises(UserError, match="training data"):
        train(tmp_path, write_rows(tmp_path / "other.jsonl", document_rows(25)))
    restarted = train(tmp_path, documents, learning_rate=1e-3, restart=True)
    assert_same_weights(restarted, train(tmp_path / "fresh", documents, learning_rate=1e-3))
    (earlier,) = (tmp_path / "replaced").iterdir()  # the abandoned run can still be finished where it went
    assert Checkpoint(earlier, "Tiny", "Base").resume_path.exists()
    assert_same_weights(train(earlier, documents), train(tmp_path / "unbroken", documents))


def test_the_batch_split_and_logging_may_change(tmp_path, documents, capsys):
    with interrupted(3):
        train(tmp_path, documents, batch_size=4)
    resumed = train(tmp_path, documents, batch_size=1, accumulation_steps=4, log_interval=3)
    assert "Resuming" in capsys.readouterr().err
    assert_same_weights(resumed, train(tmp_path / "unbroken", documents, batch_size=4), tolerance=1e-4)


def tune(folder, chats, **settings):
    full_sft.main(full_sft.Options(save_dir=folder, data_path=[chats], batch_size=2, device="cpu", **settings))


def test_a_retrained_starting_role_stops_the_resume(tmp_path, documents, chats):
    train(tmp_path, documents, max_steps=1)
    with interrupted(2):
        tune(tmp_path, chats)
    train(tmp_path, documents, max_steps=2)
    with pytest.raises(UserError, match="starting weights"):
        tune(tmp_path, chats)


@pytest.mark.parametrize("restart", [False, True])
def test_a_role_trained_onto_itself_keeps_its_true_start(tmp_path, documents, chats, restart):
    unbroken, broken = (train(tmp_path / name, documents, max_steps=1) for name in "ab")
    tune(unbroken.save_dir, chats, save_as="Base")
    for step in (1, 3):
        with interrupted(step):
            tune(broken.save_dir, chats, save_as="Base", restart=restart)
    tune(broken.save_dir, chats, save_as="Base", restart=restart)
    assert_same_weights(unbroken, broken)


def test_a_save_in_the_background_holds_its_own_step_while_training_goes_on(tmp_path, documents, monkeypatch, capsys):
    unbroken = train(tmp_path / "a", documents, **SETTINGS, save_interval=9)
    save, train_step, moved_on = Saver.save, loop.train_step, threading.Event()

    def slow_save(*args):
        assert moved_on.wait(60)
        save(*args)

    def crashing(model, update, *rest):
        stats = train_step(model, update, *rest)
        if update.step == 4:  # the weights and the optimizer's state are now past the save of step 3
            moved_on.set()
            raise MemoryError
        return stats

    monkeypatch.setattr("xihe.training.run.saves_in_background", lambda _: True)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Saver, "save", slow_save)
        patch.setattr(loop, "train_step", crashing)
        train(tmp_path / "b", documents, **SETTINGS, save_interval=9)
    assert_same_run(unbroken, train(tmp_path / "b", documents, **SETTINGS, save_interval=9))
    assert "Resuming Tiny-Base after step 3" in capsys.readouterr().err


@pytest.mark.parametrize("save_interval", [1, 1000], ids=["on the way", "the last"])
def test_a_failed_save_in_the_background_fails_the_run(tmp_path, documents, monkeypatch, save_interval):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("xihe.training.run.saves_in_background", lambda _: True)
    monkeypatch.setattr(Checkpoint, "write", full_disk)
    with pytest.raises(UserError, match="disk"):
        train(tmp_path, documents, save_interval=save_interval)
    assert read_record(tmp_path / "runs" / "Tiny-Base")["status"] == "failed"
