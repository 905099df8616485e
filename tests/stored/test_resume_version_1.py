"""The released code wrote v1-lora from FLAGS: resume.pt when stopped in step 2, unbroken.pth when left to run."""

import shutil
from pathlib import Path

import pytest
import torch

import xihe
from xihe.store.weights import load_tensors

STORED = Path(__file__).with_name("v1-lora")
FLAGS = {"init_from": "Base", "lora_name": "Mine", "lora_rank": 1, "target_modules": "q_proj,down_proj"}
FLAGS |= {"batch_size": 2, "log_interval": 4, "device": "cpu"}


def test_an_adapter_run_resumes_under_its_old_flag_and_logs_the_updates_from_before(tmp_path, chats, capsys):
    folder = shutil.copytree(STORED.with_name("v1"), tmp_path / "out")
    shutil.copytree(STORED, folder / "runs" / "Old-LoRA-Mine")
    result = xihe.lora_sft(chats, save_dir=folder, **FLAGS)
    assert "Resuming Old-LoRA-Mine after step 2" in capsys.readouterr().err
    assert result.metrics == pytest.approx({"loss": 36.530705, "balance": 1.039866}, abs=1e-3)  # as logged unbroken
    weights = [load_tensors(path)["weights"] for path in (result.path, STORED / "unbroken.pth")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
