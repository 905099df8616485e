import json
import signal

import numpy as np
import pytest

from gpt_from_scratch import prepare_data, train
from gpt_from_scratch.checkpoint import Checkpoint
from gpt_from_scratch.storage import lock_folder
from tests.store.mishaps import files_in, size_limit, zero
from tests.support import CHATS, chat_rows, write_rows
from xihe.base.errors import UserError
from xihe.base.interrupts import Interrupted

PAIRS = [(f"第{n}问", "答" * (n % 9) + str(n)) for n in range(60)]


@pytest.fixture
def fit(prepare, tmp_path):
    data = prepare(PAIRS, seq_len=24, val_frac=0.2, assistant_loss_only=True)
    defaults = {"data_dir": data, "d_model": 8, "n_layers": 1, "n_heads": 2, "device": "cpu", "lr": 1e-2}
    defaults |= {"steps": 12, "batch_size": 2, "accumulation_steps": 3, "eval_every": 4}

    def fit(name="run", **flags):
        train.main(train.Options(checkpoint_dir=tmp_path / name, **defaults | flags))
        return tmp_path / name

    return fit


@pytest.fixture
def interrupt(fit):
    def interrupt(number=signal.SIGINT, **flags):
        update = train.Trainer.update

        def signalling(self, step):
            if step == 5:
                signal.raise_signal(number)
            return update(self, step)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted, match="Saved step 5") as stop:
            patch.setattr(train.Trainer, "update", signalling)
            fit(**flags)
        assert stop.value.signal == number

    return interrupt


def contents(path):
    with np.load(path, allow_pickle=False) as stored:
        return {name: stored[name].tobytes() for name in stored.files}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_exactly(fit, interrupt, number, capsys):
    interrupt(number, dropout=0.1)
    resumed, unbroken = fit(dropout=0.1), fit("unbroken", dropout=0.1)
    assert "after step 5" in capsys.readouterr().err
    for name in ("best.npz", "latest.npz"):
        assert contents(resumed / name) == contents(unbroken / name)
    assert contents(fit("plain") / "latest.npz")["params/tok_emb"] != contents(resumed / "latest.npz")["params/tok_emb"]


def test_a_run_resumes_with_another_split_of_its_batch(fit, interrupt):
    interrupt()
    resumed, unbroken = (
        Checkpoint.load(folder / "latest.npz") for folder in (fit(batch_size=6, accumulation_steps=1), fit("unbroken"))
    )
    np.testing.assert_allclose(resumed.params["tok_emb"], unbroken.params["tok_emb"], atol=1e-5)
    assert resumed.progress.best_val_loss == pytest.approx(unbroken.progress.best_val_loss, abs=1e-5)


def test_other_settings_or_data_need_restart(fit, interrupt, prepare):
    interrupt()
    with pytest.raises(UserError, match=r"--lr was 0.01 and is now 0.02.\n.*--restart"):
        fit(lr=0.02)
    with pytest.raises(UserError, match="the data's fingerprint was"):
        fit(data_dir=prepare(CHATS, "other"))
    folder = fit(lr=0.02, restart=True)
    assert Checkpoint.load(folder / "replaced/1/latest.npz").progress.step == 5


def test_a_finished_run_is_archived_even_as_its_own_source(fit):
    folder = fit()
    earlier = contents(folder / "best.npz")
    fit(init_from=folder / "best.npz")
    fit(seed=1)
    assert contents(folder / "replaced/1/best.npz") == earlier != contents(folder / "replaced/2/best.npz")


def test_best_has_the_lowest_validation_loss(fit, capsys):
    folder = fit(lr=1.0, min_lr=1.0, warmup_steps=12, eval_every=1)
    losses = [float(line.split()[-1]) for line in capsys.readouterr().err.splitlines() if "val loss" in line]
    best = Checkpoint.load(folder / "best.npz")
    assert best.progress.step == np.argmin(losses) + 1 < 12 and not best.m


def test_init_from_takes_the_weights_and_checks_them(fit, prepare):
    source = fit("source") / "best.npz"
    folder = fit(init_from=source, lr=1e-9, d_model=None, seq_len=16)
    weights = [Checkpoint.load(path).params["0.qkv_w"] for path in (source, folder / "best.npz")]
    np.testing.assert_allclose(*weights, atol=1e-6)
    with pytest.raises(UserError, match="--tokenizer-in"):
        fit(init_from=source, data_dir=prepare(CHATS, "other"))
    with pytest.raises(UserError, match="has --d-model 8, which cannot become 16"):
        fit(init_from=source, d_model=16)
    assert not (folder / "replaced").exists()


@pytest.mark.parametrize(("lr", "message"), [(1e12, "not finite|blew up"), (3, "blew up at --lr 3: the loss")])
def test_a_diverging_run_stops_and_leaves_the_earlier_checkpoints(fit, lr, message):
    before = files_in(folder := fit())
    with pytest.raises(UserError, match=message):
        fit(lr=lr, save_every=1, eval_every=1)
    assert files_in(folder) == before


def test_a_full_disk_leaves_the_earlier_checkpoints_and_data(fit, prepare):
    data = prepare(PAIRS, "more")
    before = files_in(folder := fit()), files_in(data)
    with size_limit(2000), pytest.raises(UserError, match=r"no space to write .*best\.npz"):
        fit(seed=1)
    rows = write_rows(data.with_name("rows.jsonl"), chat_rows([(question, answer * 9) for question, answer in PAIRS]))
    with size_limit(2000), pytest.raises(UserError, match="no space to write"):
        prepare_data.main(prepare_data.Options(data_path=[rows], output_path=data))
    assert (files_in(folder), files_in(data)) == before and not (data / ".replaced").exists()


def test_zeroed_weights_are_noticed(fit):
    zero(path := fit() / "latest.npz", 64, Checkpoint.load(path).params["tok_emb"].tobytes())
    with pytest.raises(UserError, match="is damaged"):
        Checkpoint.load(path)


def test_two_runs_cannot_share_a_folder(fit, tmp_path):
    with lock_folder(tmp_path / "run"), pytest.raises(UserError, match="another run is writing"):
        fit()
    assert (fit() / "best.npz").exists()


def test_only_windows_with_enough_targets_are_drawn(fit, monkeypatch):
    shares = []

    def spy(model, optimizer, batches, *rest):
        shares.extend(share for batch in batches for share in batch.supervised.mean(axis=1))
        return 0.0

    monkeypatch.setattr(train, "train_step", spy)
    fit(seq_len=16)
    assert min(shares) < 0.25
    shares.clear()
    fit(seq_len=16, min_mask_frac=0.25)
    assert min(shares) >= 0.25


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"n_heads": 3}, "must be a multiple of --n-heads 3"),
        ({"min_mask_frac": 1.0, "seq_len": 200}, "no window reaches --min-mask-frac"),
        ({"min_lr": 1.0}, "is above --lr"),
        ({"batch_size": 0}, "--batch-size must be at least 1"),
    ],
)
def test_a_mistake_is_named(fit, flags, message):
    with pytest.raises(UserError, match=message):
        fit(**flags)


def test_a_file_that_is_no_checkpoint_is_explained(fit, tmp_path):
    whole, path = (fit() / "best.npz").read_bytes(), tmp_path / "bad.npz"
    for content in (b"", b"text", whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(UserError, match="is damaged"):
            Checkpoint.load(path)
    np.savez(path, meta=json.dumps({"version": 9}))
    with pytest.raises(UserError, match="has format 9"):
        Checkpoint.load(path)
