"""A GPU against the CPU. `make gpu-check` runs these, so they import neither datasets nor trl."""

import shutil

import pytest
import torch

import dpo
from tests.support import (
    MOE,
    TINY,
    as_flags,
    assert_same_weights,
    column,
    interrupted,
    random_model,
    record,
    run,
    script,
    train,
    train_adapter,
    write_rows,
)
from xihe.base.devices import choose_device
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_role

GPU = choose_device("auto")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU.type == "cpu", reason="no GPU")]
kinds = pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
LEARNING = {"learning_rate": 1e-2, "epochs": 2, "val_ratio": 0.2}  # enough that a wrong gradient shows in the loss


def assert_follows(found, expected):
    assert record(found)["device"].startswith(GPU.type)
    for name in ("loss", "val_loss"):
        assert column(found, name) == pytest.approx(column(expected, name), rel=0.05, abs=0.02)


@kinds
@pytest.mark.parametrize("dtype", ["auto", "float32", "float16"])
def test_each_precision_follows_the_cpu(tmp_path, documents, dtype, kind):
    expected = train(tmp_path / "a", documents, **LEARNING, **kind)
    assert column(expected, "loss")[-1] < 0.6 * column(expected, "loss")[0]
    found = train(tmp_path / "b", documents, device=str(GPU), dtype=dtype, **LEARNING, **kind)
    assert_follows(found, expected)
    assert record(found)["precision"] in (["bfloat16", "float16"] if dtype == "auto" else [dtype])


@kinds
@pytest.mark.skipif(GPU.type == "mps", reason="only CUDA and CPUs are compiled for")
def test_a_compiled_run_follows_the_cpu(tmp_path, documents, kind):
    found = train(tmp_path / "a", documents, device=str(GPU), compile="on", **LEARNING, **kind)
    assert record(found)["compiled"]
    assert_follows(found, train(tmp_path / "b", documents, **LEARNING, **kind))


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_an_interrupted_run_resumes(tmp_path, documents, dtype):
    settings = {"device": str(GPU), "dtype": dtype, "dropout": 0.1}
    with interrupted(4):
        train(tmp_path / "a", documents, **settings)
    resumed = train(tmp_path / "a", documents, **settings)
    assert record(resumed)["resumed_at"] == [4]
    assert_same_weights(resumed, train(tmp_path / "b", documents, **settings), tolerance=3e-3)  # sums vary in order


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("parallel", "dtype"), [("ddp", "auto"), ("fsdp", "auto"), ("fsdp", "float16")])
def test_two_gpus_follow_the_cpu(tmp_path, documents, parallel, dtype):
    settings = TINY | MOE | LEARNING | {"model_name": "Tiny", "max_seq_len": 32, "log_interval": 1, "save_interval": 4}
    flags = settings | {"save_dir": tmp_path / "a", "batch_size": 1, "parallel": parallel, "dtype": dtype}
    run(script("pretrain.py", documents, *as_flags(flags), ranks=2))
    assert_follows(Checkpoint(tmp_path / "a", "Tiny", "Base"), train(tmp_path / "b", documents, **settings))


def test_qlora_follows_the_cpu(tmp_path, tuned, chats):
    found, expected = (
        train_adapter(shutil.copytree(tuned.save_dir, tmp_path / name), chats, "qlora", init_from="Base", **settings)
        for name, settings in (("a", LEARNING | {"device": str(GPU)}), ("b", LEARNING))
    )
    assert_follows(found, expected)


def test_dpo_starts_level_with_its_reference_and_moves(tmp_path, tuned):
    folder = shutil.copytree(tuned.save_dir, tmp_path / "out")
    pairs = write_rows(tmp_path / "p.jsonl", [{"prompt": f"{n}?", "chosen": "好", "rejected": "no"} for n in range(8)])
    settings = {"device": str(GPU), "epochs": 4, "learning_rate": 1e-3, "log_interval": 1}
    dpo.main(dpo.Options(save_dir=folder, data_path=[pairs], **settings))
    margins = column(find_role(folder, None, "DPO"), "margin")
    assert margins[0] == pytest.approx(0, abs=1e-3) and margins[-1] > 0.1


@kinds
def test_decoding_gives_the_cpus_tokens(kind):
    model = random_model(**kind)
    prompts, greedy = [[5, 6, 7], list(range(20, 31))], Decoding(decode_strategy="greedy", max_new_tokens=12)
    expected = generate(model, prompts, greedy, ())
    assert generate(model.to(GPU), prompts, greedy, ()) == expected
