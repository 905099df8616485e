"""The v1 folders are never regenerated: what users stored in these formats must open in every later version."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import full_sft
from xihe.adapters import METHODS
from xihe.base.errors import UserError
from xihe.base.files import read_json
from xihe.store.find import RoleOptions

STORED = Path(__file__).with_name("v1")


def assert_computes_as_it_did(saved, tolerance=1e-3):
    logits = saved.load()(torch.arange(12) * 7 + 20, [12]).logits[-1, :6]
    assert logits.tolist() == pytest.approx(read_json(STORED / "logits.json")[saved.label], abs=tolerance)


@pytest.mark.parametrize("method", [None, *METHODS])
def test_a_role_and_its_adapters_open(method):
    assert_computes_as_it_did(RoleOptions(save_dir=STORED, peft_method=method).find())


def stored_copy(tmp_path, sliced):
    folder = shutil.copytree(STORED, tmp_path / "out")
    if sliced:  # the same run, interrupted on two FSDP ranks
        shutil.copytree(STORED.with_name("v1-fsdp"), folder / "runs" / "Old-Instruct", dirs_exist_ok=True)
    return folder


def resume(folder, chats):
    full_sft.main(full_sft.Options(save_dir=folder, data_path=[chats], batch_size=2, learning_rate=1e-2, device="cpu"))


@pytest.mark.parametrize("sliced", [False, True])
def test_an_interrupted_run_resumes(tmp_path, chats, capsys, sliced):
    resume(folder := stored_copy(tmp_path, sliced), chats)
    assert "Resuming Old-Instruct after step 2" in capsys.readouterr().err
    assert_computes_as_it_did(RoleOptions(save_dir=folder).find(), 0.02)  # training rounds by CPU


@pytest.mark.parametrize("damage", ["lost", "cut", "code"])
def test_damaged_slices_are_named_and_their_index_runs_no_code(tmp_path, chats, damage):
    folder = stored_copy(tmp_path, sliced=True)
    slices = folder / "runs" / "Old-Instruct" / "optimizer-2"
    if damage == "lost":
        (slices / "__1_0.distcp").unlink()
    elif damage == "cut":
        os.truncate(slices / "__1_0.distcp", 9000)
    else:
        (slices / ".metadata").write_text(f"cos\nmkdir\n(V{(tmp_path / 'ran').as_posix()}\ntR.")  # a pickle
    with pytest.raises(UserError, match="optimizer-2 is missing or damaged"):
        resume(folder, chats)
    assert not (tmp_path / "ran").exists() and (slices / "__0_0.distcp").exists()
