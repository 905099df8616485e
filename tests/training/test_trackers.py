"""--report_to, read back from each tracker's own files. wandb stays offline."""

import json
import sys

import pytest

from tests.support import TINY, as_flags, interrupted, run, script, train
from xihe.base.errors import UserError
from xihe.store.runs import read_metrics
from xihe.training import loop

SETTINGS = {"max_steps": 6, "save_interval": 2}


def crash_and_resume(folder, documents, tracker):
    """Two steps without a tracker, then a crash that loses the logged step 5, then the rest."""
    train_step = loop.train_step

    def crashing(model, update, *rest):
        if update.step == 6:
            raise MemoryError
        return train_step(model, update, *rest)

    with interrupted(step=2):
        train(folder, documents, **SETTINGS)
    assert not list(folder.glob(f"runs/*/{tracker}*"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(loop, "train_step", crashing)
        train(folder, documents, report_to=tracker, **SETTINGS)
    run_dir = train(folder, documents, report_to=tracker, **SETTINGS).run_dir
    return run_dir, [(row["step"], pytest.approx(row["loss"])) for row in read_metrics(run_dir)]


def tensorboard_losses(run_dir):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = [
        event for path in (run_dir / "tensorboard").iterdir() for event in LegacyEventFileLoader(str(path)).Load()
    ]
    return [
        (event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == "loss"
    ]


def wandb_losses(path):
    """The file and each record open with 7 bytes. Records are whole, as long as the file is under one 32 kB block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        history, data = Record.FromString(data[7:end]).history, data[end:]
        if values := {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}:
            yield values["_step"], values["loss"]


def test_tensorboard_gets_each_step_once(tmp_path, documents):
    run_dir, losses = crash_and_resume(tmp_path, documents, "tensorboard")
    assert len(losses) == 6 and tensorboard_losses(run_dir) == losses


def test_wandb_gets_each_step_once_in_one_run(tmp_path, documents, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    import wandb

    try:
        run_dir, losses = crash_and_resume(tmp_path, documents, "wandb")
    finally:
        wandb.teardown()
    files = sorted(run_dir.glob("wandb/offline-run-*/*.wandb"))
    assert len(losses) == 6 and [sent for path in files for sent in wandb_losses(path)] == losses
    assert len(files) == 2 and files[0].name == files[1].name


def test_only_the_first_rank_reports(tmp_path, documents):
    settings = {"save_dir": tmp_path, "max_steps": 2, "log_interval": 1, "device": "cpu", "report_to": "tensorboard"}
    run(script("pretrain.py", documents, *as_flags(TINY | settings), ranks=2))
    (run_dir,) = tmp_path.glob("runs/*-Base")
    assert [step for step, _ in tensorboard_losses(run_dir)] == [1, 2]


@pytest.mark.parametrize("tracker", ["tensorboard", "wandb"])
def test_a_missing_library_stops_the_run_before_it_starts(tmp_path, documents, monkeypatch, tracker):
    monkeypatch.setitem(sys.modules, tracker, None)
    with pytest.raises(UserError, match=f"pip install {tracker}"):
        train(tmp_path, documents, report_to=tracker)
    assert not list(tmp_path.iterdir())
