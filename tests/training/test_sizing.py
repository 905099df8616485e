import sys

import pytest
import torch

import pretrain
import xihe
from benchmarks.shapes import store_random_model
from tests.support import TINY, interrupted, run, train, write_rows
from xihe.base.errors import UserError
from xihe.model import XiheConfig
from xihe.training import loop
from xihe.training.objective import StepStats
from xihe.training.sizing import dry_run_updates, print_forecast


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_dry_run_writes_nothing_and_leaves_an_interrupted_run_as_it_is(tmp_path, documents, capsys):
    train(tmp_path / "out", documents, dry_run=True)
    assert not (tmp_path / "out").exists()
    with interrupted(2):
        train(tmp_path / "out", documents)
    before, _ = contents(tmp_path), capsys.readouterr()
    train(tmp_path / "out", documents, dry_run=True, epochs=5)
    assert contents(tmp_path) == before
    printed = capsys.readouterr().out
    assert "Dry run of 60 update(s)" in printed and "for 60 updates" in printed


def test_a_dry_run_meets_the_largest_batches_once_the_optimizer_has_its_state(tmp_path, monkeypatch):
    rows = [{"question": f"{number}?", "answer": "a b " * (number % 9 + 1)} for number in range(60)]
    rows += [{"question": "long " * 90, "answer": "no"}, {"question": "?", "answer": "long " * 70}]
    data, sizes, train_step = write_rows(tmp_path / "rows.jsonl", rows), [], loop.train_step

    def measuring(model, update, *rest):
        sizes.append([max(len(getattr(batch, name)) for batch in update.batches) for name in ("input_ids", "targets")])
        return train_step(model, update, *rest)

    store_random_model(XiheConfig(**TINY), tmp_path)
    monkeypatch.setattr(loop, "train_step", measuring)
    for dry_run in (True, False):
        xihe.lora_sft(data, save_dir=tmp_path, batch_size=1, accumulation_steps=3, device="cpu", dry_run=dry_run)
    tokens, targets = zip(*sizes[len(sizes) // 2 :], strict=True)
    assert sizes[1] != sizes[2] and (sizes[1][0], sizes[2][1]) == (max(tokens), max(targets))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a child does not start from its parent's peak")
def test_the_peak_memory_is_not_that_of_the_parent_process():
    child = "import torch, xihe.base.devices as d; print(d.peak_memory(torch.device('cpu')))"
    parent = f"import subprocess, sys; held = b'x' * 10**9; subprocess.run([sys.executable, '-c', {child!r}])"
    assert 5e7 < int(run([sys.executable, "-c", parent]).stdout) < 1e9


@pytest.mark.parametrize(
    ("parameters", "steps", "expected"),
    [(10**6, 5000, 60), (10**7, 5000, 25), (10**9, 5000, 6), (10**6, 20, 20), (10**6, 1, 6)],
)
def test_a_dry_run_is_longer_for_a_cheaper_update(parameters, steps, expected):
    assert dry_run_updates(parameters, 4000 * steps, steps) == expected


def test_the_forecast_leaves_out_the_slow_first_updates(capsys):
    timed = [StepStats(tokens=100, seconds=seconds) for seconds in (50.0, 9.0, 9.0, 1.0, 3.0)]
    print_forecast(timed, 1830, 183_000, torch.device("cpu"))
    text = capsys.readouterr().out
    assert "50 tokens/s" in text and "Expected: 1:01:00" in text


@pytest.mark.parametrize(
    ("batch_size", "advice"),
    [(8, "--batch_size 4 --accumulation_steps 4"), (9, "--batch_size 3 --accumulation_steps 6"), (1, "checkpointing")],
)
def test_running_out_of_memory_names_what_to_try(tmp_path, documents, monkeypatch, batch_size, advice):
    monkeypatch.setattr(pretrain, "next_token_loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=advice):
        train(tmp_path, documents, batch_size=batch_size, accumulation_steps=2)


def test_another_error_is_not_taken_for_it(tmp_path, documents, monkeypatch):
    monkeypatch.setattr(pretrain, "next_token_loss", lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="size of tensor"):
        train(tmp_path, documents)
