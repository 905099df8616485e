"""The released code wrote v1-lora from FLAGS and v1-pretrain from PRETRAINING.

Each has the resume.pt of a run that was stopped in step 2, and the unbroken.pth of one that was left to run.
"""

import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import xihe
from tests.support import CHATS, document_rows, interrupted, write_rows
from xihe.base.errors import UserError
from xihe.base.files import file_fingerprint, write_json
from xihe.store.seen import Seen
from xihe.store.weights import load_tensors

STORED = Path(__file__).with_name("v1-lora")
FLAGS = {"init_from": "Base", "lora_name": "Mine", "lora_rank": 1, "target_modules": "q_proj,down_proj"}
FLAGS |= {"batch_size": 2, "log_interval": 4, "device": "cpu"}
PRETRAINING = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
PRETRAINING |= {"epochs": 3, "device": "cpu", "tokenizer_path": STORED.with_name("v1") / "Old-tokenizer.json"}


def test_pretraining_resumes_twice_with_the_defaults_that_it_began_with(tmp_path, capsys):
    data = write_rows(tmp_path / "texts.jsonl", document_rows(24, longest=40))
    shutil.copytree(stored := STORED.with_name("v1-pretrain"), tmp_path / "runs" / "Xihe-4K-Base")
    with interrupted(5):
        xihe.pretrain(data, save_dir=tmp_path, **PRETRAINING)
    result = xihe.pretrain(data, save_dir=tmp_path, **PRETRAINING)
    assert re.findall(r"Resuming Xihe-4K-Base after step (\d)", capsys.readouterr().err) == ["2", "5"]
    torch.testing.assert_close(load_tensors(result.path), load_tensors(stored / "unbroken.pth"), atol=1e-4, rtol=0)


def test_an_adapter_run_resumes_under_its_old_flag_and_logs_the_updates_from_before(tmp_path, chats, capsys):
    folder = shutil.copytree(STORED.with_name("v1"), tmp_path / "out")
    shutil.copytree(STORED, folder / "runs" / "Old-LoRA-Mine")
    result = xihe.lora_sft(chats, save_dir=folder, **FLAGS)
    assert "Resuming Old-LoRA-Mine after step 2" in capsys.readouterr().err
    assert result.metrics == pytest.approx({"loss": 36.530705, "balance": 1.039866}, abs=1e-3)  # as logged unbroken
    weights = [load_tensors(path)["weights"] for path in (result.path, STORED / "unbroken.pth")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("change", [None, "file", "command"])
def test_a_run_resumes_on_a_file_that_the_released_code_misread(tmp_path, monkeypatch, capsys, change):
    """It dropped `Complex_CoT`, so to it this file was the one that the stored run was trained on."""
    rows = [{"question": question, "Complex_CoT": "Think.", "answer": answer} for question, answer in CHATS]
    path = write_rows(tmp_path / "chats.jsonl", rows)
    folder = shutil.copytree(STORED.with_name("v1"), tmp_path / "out")
    run_dir = shutil.copytree(STORED, folder / "runs" / "Old-LoRA-Mine")
    Seen().write(run_dir, np.zeros(1, np.uint64))
    files = {"train": {"files": {path: file_fingerprint(Path(path))}}}
    write_json(run_dir / "run.json", {"format_version": 1, "command": ["lora_sft.py", path], "data": files})
    monkeypatch.setattr("sys.argv", ["lora_sft.py", path, *["--val_ratio", "0"] * (change == "command")])
    if change == "file":
        write_rows(Path(path), rows[::-1])
    with pytest.raises(UserError, match="training data: was") if change else nullcontext():
        assert xihe.lora_sft(path, save_dir=folder, **FLAGS).steps == 4
    assert ("Only the last 2 of 4 updates will learn it" in capsys.readouterr().err) == (not change)
    if not change:
        assert xihe.eval_model(path, save_dir=folder, role="LoRA-Mine")["in_training"] == len(CHATS)
