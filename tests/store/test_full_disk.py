import errno
import io
import os
import shutil
from contextlib import suppress
from itertools import count

import pytest

import xihe
from tests.store.mishaps import files_in, size_limit
from tests.support import assert_same_weights, column, interrupted, train, train_adapter
from xihe.base.errors import DiskFull, UserError
from xihe.base.files import replacing_write
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_role
from xihe.training import report


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def out(tuned, tmp_path):
    return shutil.copytree(tuned.save_dir, tmp_path / "out")


def assert_fails_and_loses_nothing(folder, size, write):
    """`write` has run once before, so that there is an earlier result, and the token cache is filled."""
    write()
    before, entries = files_in(folder), set(folder.rglob("*"))
    with size_limit(size), pytest.raises(UserError, match=r"^no space to write [^\n]*$") as raised:
        write()
    assert "partial" not in str(raised.value)
    assert files_in(folder) == before and set(folder.rglob("*")) == entries


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("full_sft", {}),
        ("full_sft", {"init_from": "Instruct"}),
        ("lora_sft", {"lora_rank": 32}),
        ("peft_sft", {"lora_rank": 32}),
    ],
)
def test_a_role_or_adapter_trained_again_stays_as_it_was(out, chats, exported, command, flags):
    flags = flags | {"save_dir": out, "max_steps": 1} | ({"model_path": exported} if command == "peft_sft" else {})
    size = 600_000 if command == "full_sft" else 60_000
    assert_fails_and_loses_nothing(out, size, lambda: getattr(xihe, command)(chats, device="cpu", **flags))
    assert find_role(out, None, None).role == "Instruct"


def test_room_for_the_weights_but_not_for_the_resume_state_moves_nothing(out, chats):
    flags = {"save_dir": out, "max_steps": 2, "save_interval": 1, "device": "cpu"}
    assert_fails_and_loses_nothing(out, 1_500_000, lambda: xihe.full_sft(chats, **flags))


def test_a_new_shape_moves_no_role(tmp_path, documents):
    widths = iter([32, 64])
    assert_fails_and_loses_nothing(tmp_path, 1_500_000, lambda: train(tmp_path, documents, hidden_size=next(widths)))


def test_a_merge_and_an_import_leave_the_role_that_they_would_replace(out, chats, exported):
    train_adapter(out, chats, "lora", max_steps=1)
    merge = {"save_dir": out, "peft_method": "lora", "save_as": "Merged"}
    assert_fails_and_loses_nothing(out, 600_000, lambda: xihe.convert_model(**merge))
    base = Checkpoint(out, find_role(out, None, None).name, "Base")
    roles = iter(["Imported", "Base"])
    flags = {"model_path": exported, "save_dir": out, "model_name": base.name}
    assert_fails_and_loses_nothing(out, 600_000, lambda: xihe.import_model(save_as=next(roles), **flags))


@pytest.mark.parametrize("size", [1000, 600_000])
@pytest.mark.parametrize("shell", ["auto", "gguf"])
def test_an_export_stays_as_it_was(out, shell, size):
    assert_fails_and_loses_nothing(out, size, lambda: xihe.convert_model(save_dir=out, shell=shell))


@pytest.mark.parametrize("call", ["fsync", "rename", "mkdir"])
def test_whichever_call_finds_no_room_the_role_is_whole(tmp_path, documents, monkeypatch, call):
    earlier = train(tmp_path / "earlier", documents, max_steps=1, val_ratio=0.1)
    new, real = train(tmp_path / "new", documents, max_steps=2, val_ratio=0.1), getattr(os, call)
    monkeypatch.setattr(report, "plot_losses", lambda *_: None)
    for failing in count():
        folder, calls = shutil.copytree(earlier.save_dir, tmp_path / str(failing)), count()
        with monkeypatch.context() as patch:
            patch.setattr(os, call, lambda *a, n=failing, calls=calls: (no_space if next(calls) == n else real)(*a))
            expected = earlier
            with suppress(OSError):
                train(folder, documents, max_steps=2, val_ratio=0.1)
                expected = new
        assert_same_weights(find_role(folder, None, None), expected)
        if expected is earlier:
            assert files_in(folder) == files_in(earlier.save_dir)
        if next(calls) <= failing:
            break
    assert failing > 2


def test_a_later_save_that_fails_leaves_the_one_before_to_resume_from(tmp_path, documents):
    with interrupted(2):
        train(tmp_path / "a", documents, save_interval=3)
    with size_limit(1_500_000), pytest.raises(DiskFull):
        train(tmp_path / "a", documents, save_interval=3)
    assert_same_weights(*(train(tmp_path / name, documents, save_interval=3) for name in "ab"))


def test_a_plot_a_record_and_a_log_that_cannot_be_written_cost_no_save(tmp_path, documents, monkeypatch, capsys):
    flags = {"val_ratio": 0.1, "eval_interval": 2, "max_steps": 6}
    unharmed = train(tmp_path / "a", documents, **flags)
    monkeypatch.setattr(report, "plot_losses", no_space)
    monkeypatch.setattr(report, "write_record", no_space)
    assert_same_weights(train(tmp_path / "b", documents, **flags), unharmed)
    assert capsys.readouterr().err.count("Could not write loss.png") == 1
    monkeypatch.setattr("sys.stderr", type("Full", (io.StringIO,), {"write": no_space})())
    assert_same_weights(train(tmp_path / "c", documents, **flags), unharmed)


def test_metrics_that_were_cut_short_are_written_whole_once_there_is_room(tmp_path, documents, monkeypatch):
    add = report.Report.add

    def cramped(self, *row):
        with size_limit((self.run_dir / "metrics.jsonl").stat().st_size + (9 if self.progress.step == 2 else 10**6)):
            add(self, *row)

    monkeypatch.setattr(report.Report, "add", cramped)
    monkeypatch.setattr(report, "log", lambda _: None)  # pytest keeps stderr in a file
    assert column(train(tmp_path, documents, max_steps=4), "step") == [1, 2, 3, 4]


def test_an_earlier_data_file_is_moved_only_once_the_new_one_is_on_the_disk(tmp_path, monkeypatch):
    (path := tmp_path / "rows.jsonl").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(DiskFull, match=r"rows\.jsonl"), replacing_write(path) as file:
        file.write(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
