"""Version 2 of the config, the adapter and the resume state, and the way there from version 1.

The v2 folder is never regenerated. It holds an imported base model of Qwen2's family with random weights, a LoRA, and
a run of RESUMED that was stopped after step 2. logits.json has what the first two, and an unbroken run, computed.
"""

import shutil
from pathlib import Path

import pytest
import torch

import xihe
from xihe.adapters import METHODS
from xihe.base.files import read_json
from xihe.store.find import find_saved

STORED = Path(__file__).with_name("v2")
RESUMED = {"batch_size": 2, "learning_rate": 1e-2, "device": "cpu"}


def assert_computes_as_it_did(saved, version=STORED, tolerance=1e-3):
    logits = saved.load()(torch.arange(12) * 7 + 20, [12]).logits[-1, :6]
    assert logits.tolist() == pytest.approx(read_json(version / "logits.json")[saved.label], abs=tolerance)


@pytest.mark.parametrize("role", ["Imported", "LoRA-Default"])
def test_an_import_and_its_adapter_open(role):
    assert_computes_as_it_did(saved := find_saved(STORED, None, role))
    assert saved.facts().source["license"] == "mit" and saved.is_pretrained()


def test_an_interrupted_run_resumes(tmp_path, chats, capsys):
    xihe.full_sft(chats, save_dir=(folder := shutil.copytree(STORED, tmp_path / "out")), **RESUMED)
    assert "Resuming Source-Instruct after step 2" in capsys.readouterr().err
    assert_computes_as_it_did(find_saved(folder), tolerance=0.02)  # training rounds by CPU


def test_a_version_1_model_that_gains_a_role_keeps_all_that_it_had(tmp_path, chats):
    folder = shutil.copytree(first := STORED.with_name("v1"), tmp_path / "out")
    xihe.full_sft(chats, save_dir=folder, save_as="New", max_steps=1)
    before, after = (read_json(one / "Old-config.json") for one in (first, folder))
    assert (before["format_version"], after["format_version"]) == (1, 2) and not (folder / "replaced").exists()
    for role in ["Base", *(f"{method.title}-Default" for method in METHODS.values())]:
        assert_computes_as_it_did(find_saved(folder, None, role), first)
