"""v1/ was written by Xihe 0.1.0 and is never regenerated: what users stored then must open in every later version."""

import shutil
from pathlib import Path

import pytest
import torch

import full_sft
from model import XiheForCausalLM
from xihe.adapters.stored import METHODS
from xihe.files import read_json
from xihe.selection import RoleOptions

STORED = Path(__file__).with_name("v1")


def assert_computes_as_it_did(saved, tolerance=1e-3):
    logits = saved.load(XiheForCausalLM.from_state)(torch.arange(12) * 7 + 20, [12]).logits[-1, :6]
    assert logits.tolist() == pytest.approx(read_json(STORED / "logits.json")[saved.label], abs=tolerance)


@pytest.mark.parametrize("method", [None, *METHODS])
def test_a_role_and_its_adapters_open(method):
    assert_computes_as_it_did(RoleOptions(save_dir=STORED, peft_method=method).checkpoint())


def test_an_interrupted_run_resumes(tmp_path, chats, capsys):
    folder = shutil.copytree(STORED, tmp_path / "out")
    full_sft.main(full_sft.Options(save_dir=folder, data_path=[chats], batch_size=2, learning_rate=1e-2, device="cpu"))
    assert "Resuming Old-Instruct after step 2" in capsys.readouterr().err
    assert_computes_as_it_did(RoleOptions(save_dir=folder).checkpoint(), 0.02)  # training rounds by CPU
