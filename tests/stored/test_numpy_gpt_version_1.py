"""The v1-numpy folder is never regenerated: what users stored in these formats must open in every later version.

The released code wrote all of it from chats.jsonl. `data` came from PREPARE, and `run` from TRAIN, stopped by SIGINT
in step 60. expected.json holds what that code computed from them, and from an uninterrupted run of TRAIN.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from gpt_from_scratch import prepare_data, sample, train
from gpt_from_scratch.checkpoint import Checkpoint
from gpt_from_scratch.corpus import read_corpus, read_tokenizer
from gpt_from_scratch.model import GPT
from xihe.base.files import read_json
from xihe.base.flags import parse

STORED = Path(__file__).with_name("v1-numpy")
EXPECTED = read_json(STORED / "expected.json")
PREPARE = (
    "--input chats.jsonl --out-dir data --tokenizer-type subword --vocab-size 64 --seq-len 20 --val-frac 0.25 "
    "--assistant-loss-only"
)
TRAIN = (
    "--data-dir data --checkpoint-dir run --steps 80 --batch-size 3 --accumulation-steps 2 --d-model 8 --n-layers 1 "
    "--n-heads 2 --lr 2e-2 --dropout 0.1 --eval-every 25 --device cpu"
)


@pytest.fixture
def stored_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED, tmp_path / "copy"))
    return folder


def run_command(command, flags):
    command.main(parse(command.Options, flags.split()))


def assert_computes_as_it_did(path, expected, tolerance=1e-5):
    checkpoint = Checkpoint.load(path)
    model = GPT(checkpoint.config, checkpoint.params)
    logits = model.next_logits(list(range(2, 22)), model.new_cache())[:8]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=tolerance)
    assert checkpoint.progress.step == expected["step"]
    assert checkpoint.progress.best_val_loss == pytest.approx(expected["best_val_loss"], abs=tolerance)


def test_the_tokenizer_gives_the_same_ids():
    assert read_tokenizer(STORED / "data" / "tokenizer.json").encode(EXPECTED["text"]) == EXPECTED["ids"]


def test_the_data_folder_opens():
    corpus = read_corpus(STORED / "data")
    for name, split in (("train", corpus.train), ("val", corpus.val)):
        assert {"tokens": split.tokens.tolist(), "mask": split.mask.tolist()} == EXPECTED[name]
    assert corpus.seq_len == 20


def test_the_same_chats_prepare_to_the_same_data(stored_copy):
    """Otherwise a run would refuse to resume on data that was prepared again."""
    shutil.rmtree(stored_copy / "data")
    run_command(prepare_data, PREPARE)
    assert read_corpus(stored_copy / "data").fingerprint == read_corpus(STORED / "data").fingerprint


@pytest.mark.parametrize("name", ["run/best.npz", "run/latest.npz"])
def test_a_checkpoint_opens_with_every_array(name):
    assert_computes_as_it_did(STORED / name, EXPECTED[name])
    checkpoint = Checkpoint.load(STORED / name)
    assert checkpoint.tokenizer.encode(EXPECTED["text"]) == EXPECTED["ids"]
    groups = {"params": checkpoint.params, "m": checkpoint.m, "v": checkpoint.v}
    loaded = {f"{group}/{key}": array for group, arrays in groups.items() for key, array in arrays.items()}
    with np.load(STORED / name) as stored:
        np.testing.assert_equal(loaded, {key: stored[key] for key in stored.files if key != "meta"})


def test_greedy_sampling_gives_the_same_answer(stored_copy, capsys):
    run_command(sample, "--checkpoint run/best.npz --data-dir data --prompt 猫是什么？ --device cpu")
    assert capsys.readouterr().out == EXPECTED["answer"] + "\n"


def test_an_interrupted_run_resumes_to_the_uninterrupted_result(stored_copy, capsys):
    run_command(train, TRAIN)
    assert "after step 60" in capsys.readouterr().err
    for name in ("best.npz", "latest.npz"):  # the tolerance is for CPUs that round differently in training
        assert_computes_as_it_did(stored_copy / "run" / name, EXPECTED[f"unbroken/{name}"], 1e-3)
