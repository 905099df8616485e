import copy
import json
import math

import numpy as np
import pytest
import torch

import cpt
import eval_model
import full_sft
import pretrain
from tests.support import (
    MOE,
    TINY,
    as_flags,
    assert_same_weights,
    column,
    document_rows,
    random_model,
    record,
    run,
    script,
    train,
    weights_of,
    write_rows,
)
from xihe.base import devices
from xihe.base.errors import UserError
from xihe.data.batch import Batch
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding
from xihe.store.artifact import RoleFacts
from xihe.store.checkpoint import Checkpoint
from xihe.store.runs import read_metrics
from xihe.training import loop
from xihe.training.objective import Metric, next_token_loss
from xihe.training.options import TrainOptions
from xihe.training.parallel import Ranks
from xihe.training.plan import Plan
from xihe.training.run import BestMetric
from xihe.training.stage import Stage
from xihe.training.updates import Update, UpdateSource


def test_accumulation_changes_neither_rates_nor_logged_losses(tmp_path, documents):
    whole = train(tmp_path / "a", documents, batch_size=4, log_interval=2)
    split = train(tmp_path / "b", documents, batch_size=1, accumulation_steps=4, log_interval=8)
    assert column(whole, "step") == column(split, "step") == [2, 4, 6]
    for key in ("lr", "tokens", "loss"):
        assert column(whole, key) == pytest.approx(column(split, key), rel=1e-4)


def test_a_run_shorter_than_one_window_still_learns_saves_and_leaves_its_record(tmp_path, documents):
    done = train(tmp_path, documents, batch_size=8, accumulation_steps=8, dtype="float16", val_ratio=0.2)
    assert weights_of(done)["layers.0.mlp.down_proj.weight"].any()
    (row,) = read_metrics(done.run_dir)
    assert set(row) == {"step", "loss", "lr", "tokens", "tokens_per_second", "val_loss"}
    facts = record(done)
    assert (facts["status"], facts["precision"], facts["device"]) == ("finished", "float32", "cpu (1 thread)")
    assert facts["tokens"] == facts["data"]["train"]["tokens"] == row["tokens"]
    assert (done.run_dir / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert not done.resume_path.exists()


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_each_optimizer_learns(tmp_path, documents, optimizer, kind):
    losses = column(train(tmp_path, documents, optimizer=optimizer, learning_rate=1e-2, epochs=4, **kind), "loss")
    assert losses[-1] < losses[0] - 4


def test_the_best_weights_are_kept_beside_the_last(tmp_path, documents, capsys):
    other = write_rows(tmp_path / "v.jsonl", [{"text": "完全不同的文字, quite unlike 0: the rest"}])
    done = train(tmp_path, documents, val_path=[other], eval_interval=2, learning_rate=5e-3, epochs=3)
    losses = column(done, "val_loss")
    assert min(losses) < losses[-1]
    for role, expected in (("Base-best", min(losses)), ("Base", losses[-1])):
        capsys.readouterr()
        eval_model.main(eval_model.Options(save_dir=tmp_path, role=role, data_path=[other], json=True))
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, rel=1e-5)


def test_prefetching_threads_change_nothing(tmp_path, documents):
    assert_same_weights(*(train(tmp_path / str(n), documents, num_workers=n, epochs=2) for n in (0, 3)))


@pytest.mark.parametrize("poison", ["the loss", "the gradient"])
@pytest.mark.parametrize("save_interval", [2, 100])
def test_a_non_finite_value_stops_the_run_and_touches_no_good_file(
    tmp_path, documents, monkeypatch, poison, save_interval
):
    done, calls, before = train(tmp_path, documents, max_steps=1), [], {}

    def failing(model, batch):
        loss = next_token_loss(model, batch)
        calls.extend([batch] * torch.is_grad_enabled())
        if len(calls) < 4:
            return loss
        before.update({path: path.read_bytes() for path in tmp_path.rglob("*.pt*")})
        if poison == "the gradient":
            loss.total.register_hook(lambda gradient: gradient * math.nan)
        return loss._replace(total=loss.total + (math.inf if poison == "the loss" else 0))

    monkeypatch.setattr(pretrain, "next_token_loss", failing)
    with pytest.raises(UserError, match=f"{poison} is not finite after 3"):
        train(tmp_path, documents, save_interval=save_interval)
    assert done.weights_path in before
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.pt*")}
    assert record(done)["status"] == ("failed" if save_interval == 2 else "finished")  # that of the weights in place


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_half_precision_really_runs_in_it_and_follows_fp32(tmp_path, documents, monkeypatch, dtype, kind):
    """A CPU never chooses half precision, but it can run the same path."""
    exact, seen = train(tmp_path / "a", documents, max_steps=4, **kind), set()

    def watching(model, batch):
        mlp = model.layers[0].mlp
        with getattr(mlp, "experts", mlp).register_forward_hook(lambda _, __, output: seen.add(output.dtype)):
            return next_token_loss(model, batch)

    monkeypatch.setattr(loop, "choose_dtype", lambda *_: dtype)
    monkeypatch.setattr(pretrain, "next_token_loss", watching)
    half = train(tmp_path / "b", documents, max_steps=4, **kind)
    assert seen == {dtype}
    assert f"torch.{record(half)['precision']}" == str(dtype)
    assert {tensor.dtype for tensor in weights_of(half).values()} == {torch.float32}
    assert column(half, "loss") == pytest.approx(column(exact, "loss"), rel=0.02)


@pytest.mark.parametrize(
    ("has_bf16", "asked", "width", "used"),
    [
        (True, "auto", 256, "bfloat16"),
        (True, "auto", 32, "float32"),
        (True, "bfloat16", 32, "bfloat16"),
        (True, "float32", 256, "float32"),
        (True, "float16", 32, "float32"),
        (False, "auto", 256, "float32"),
        (False, "bfloat16", 32, "float32"),
    ],
)
def test_a_cpu_takes_bf16_only_if_it_has_the_instructions(
    tmp_path, documents, monkeypatch, has_bf16, asked, width, used
):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: has_bf16)
    done = train(tmp_path, documents, dtype=asked, hidden_size=width, num_hidden_layers=1, max_steps=1)
    assert record(done)["precision"] == used


def test_two_ranks_with_idle_experts_finish_and_match_one_process(tmp_path):
    data = write_rows(tmp_path / "d.jsonl", document_rows(30, longest=1))
    shape = MOE | {"num_routed_experts": 8, "max_seq_len": 2, "max_steps": 5, "val_ratio": 0.1, "log_interval": 1}
    alone = train(tmp_path / "a", data, batch_size=2, **shape)
    flags = TINY | shape | {"save_dir": tmp_path / "b", "model_name": "Tiny", "batch_size": 1, "device": "cpu"}
    result = run(script("pretrain.py", data, *as_flags(flags), ranks=2))
    together = Checkpoint(tmp_path / "b", "Tiny", "Base")
    assert result.stderr.count("step 5/5") == 1
    for key in ("loss", "val_loss", "tokens", "balance"):
        assert column(together, key) == pytest.approx(column(alone, key), rel=1e-4)
    assert_same_weights(alone, together, tolerance=1e-3)


def test_later_stages_take_shape_and_tokenizer_from_the_folder(tmp_path, documents, chats):
    base = train(tmp_path, documents, max_steps=1, **MOE)
    common = {"save_dir": tmp_path, "max_steps": 1, "device": "cpu"}
    long = write_rows(tmp_path / "long.jsonl", [{"text": "水 the cat runs。" * 30}])
    cpt.main(cpt.Options(data_path=[long], max_seq_len=64, rope_theta=5e4, dropout=0.1, **common))
    full_sft.main(full_sft.Options(data_path=[chats], init_from="CPT", max_seq_len=48, **common))
    facts = [base.as_role(role).facts() for role in ("Base", "CPT", "Instruct")]
    assert facts == [RoleFacts(False, 32, 1e6), RoleFacts(False, 64, 5e4), RoleFacts(True, 64, 5e4)]
    config = base.as_role("Instruct").load().config
    assert (config.use_moe, config.rope_theta, config.dropout) == (True, 5e4, 0)


class Rollouts(UpdateSource):
    """Not a data set: each update is the model's own continuation of one token, as the model is by then."""

    def __init__(self, model, options, rewards):
        self.model, self.rewards, self.plan, self.weights = model, rewards, Plan(8, options, Ranks()), []
        counts = {"kind": "text", "samples": 8, "tokens": 32, "longest": 5, "fingerprint": ""}
        self.summary = {"train": counts, "validation": counts}

    def updates(self, first_step):
        for step in range(first_step, self.plan.steps + 1):
            self.weights.append(copy.deepcopy(self.model.state_dict()))
            (reply,) = generate(self.model, [[step]], Decoding(seed=step, max_new_tokens=step), [])
            batch = Batch.pack([(np.array(reply.prompt + reply.tokens), np.arange(step + 1) > 0)])
            yield Update(step, [batch], 1, 1, step)

    def validate(self, model, objective):
        step = len(self.weights)
        return {"loss": 1 / step, "reward": self.rewards[step - 1]}

    def trial_updates(self, with_largest):
        return self.updates(1)

    def hashes(self):
        return np.arange(8, dtype="<u8")


def test_fit_takes_any_source_of_updates_and_keeps_the_weights_that_the_stages_metric_prefers(tmp_path, tokenizer):
    def objective(model, batch):
        return next_token_loss(model, batch)._replace(metrics={"length": Metric(len(batch.targets), 1)})

    model, options = random_model(), TrainOptions(data_path=[], max_steps=4, eval_interval=2, device="cpu")
    source = Rollouts(model, options, rewards=[0, 0.9, 0, 0.2])
    stage = Stage(Checkpoint(tmp_path, "Tiny", "RL"), tokenizer, best=BestMetric("reward", greater_is_better=True))
    result = loop.fit(model, source, objective, options, stage)
    assert (result.steps, result.best_step, result.metrics["val_reward"]) == (4, 2, 0.2)
    assert column(stage.target, "length") == [1.5, 3.5]  # by its own count, not by the targets'
    assert record(stage.target)["best_val_reward"] == 0.9
    torch.testing.assert_close(weights_of(stage.target.as_role("RL-best")), source.weights[2], rtol=0, atol=0)
    assert not torch.equal(source.weights[2]["norm.weight"], source.weights[1]["norm.weight"])
