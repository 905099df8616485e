import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import chat
import dpo
import eval_model
import full_sft
import trl_dpo
from tests.support import (
    CHATS,
    MOE,
    as_flags,
    assert_same_weights,
    interrupted,
    random_model,
    run,
    save_model,
    script,
    train_adapter,
    weights_of,
    write_rows,
)
from xihe.base.errors import UserError
from xihe.convert.folder import export
from xihe.dataset import load_data
from xihe.hf.dpo import dpo_trainer
from xihe.hf.models import load_their_tokenizer
from xihe.model import XiheForCausalLM
from xihe.objectives.dpo import DPO, pair_log_probs
from xihe.store.find import find_role
from xihe.store.runs import read_metrics
from xihe.training import loop

LN2 = math.log(2)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """16 easy pairs of unequal lengths, and one whose answers lie past any limit."""
    rows = [
        {"prompt": f"Is {n} a number?", "chosen": "Yes" + "!" * (n % 3), "rejected": "No, it is not."}
        for n in range(16)
    ]
    rows.append({"prompt": "so " * 2000, "chosen": "a", "rejected": "b"})
    return write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)


@pytest.fixture
def folder(tuned, tmp_path):
    return shutil.copytree(tuned.save_dir, tmp_path / "out")


def align(folder, data, **settings):
    options = dpo.Options(save_dir=folder, data_path=[data], **{"log_interval": 1, "device": "cpu"} | settings)
    dpo.main(options)
    result = find_role(folder, None, options.save_as)
    return result, read_metrics(result.run_dir)


def evaluate(capsys, folder, data, **settings):
    capsys.readouterr()
    eval_model.main(eval_model.Options(save_dir=folder, data_path=[data], json=True, device="cpu", **settings))
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("length_normalize", [False, True])
def test_loss_and_gradient_equal_trls(tmp_path, pairs, tokenizer, length_normalize):
    ours = [random_model(seed, vocab_size=6400) for seed in (0, 1)]
    for model, name in zip(ours, ("policy", "reference"), strict=True):
        export(model, save_model(model, tmp_path), tmp_path / name, "auto", "float32")
    policy, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / n) for n in ("policy", "reference")
    )
    data, preference = load_data([pairs], tokenizer, 64), DPO(beta=0.3, length_normalize=length_normalize)

    data.reference.copy_(pair_log_probs(ours[1], data, [range(16)]))
    loss = preference.loss(ours[0], data.batch([3, 4, 8]))
    (loss.total / loss.num_targets).backward()

    build = dpo_trainer(data, reference, load_their_tokenizer(str(tmp_path / "policy")), preference)
    trainer = build({"output_dir": str(tmp_path / "trl"), "use_cpu": True, "bf16": False}, model=policy)
    wanted = trainer.compute_loss(policy, trainer.data_collator([{"index": index} for index in (3, 4, 8)]))
    wanted.backward()

    assert abs(wanted.item() - LN2) > 0.01
    torch.testing.assert_close(loss.total / 3, wanted, rtol=1e-4, atol=0)
    for name, weight in ours[0].named_parameters():
        theirs = policy.get_parameter(f"model.{name}").grad
        torch.testing.assert_close(weight.grad, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())


def test_default_settings_start_at_ln_2_and_clearly_learn(folder, pairs, capsys):
    result, rows = align(folder, pairs, epochs=10)
    assert "dropped 1 longer than --max_seq_len" in capsys.readouterr().err
    assert (rows[0]["loss"], rows[0]["accuracy"], rows[0]["margin"]) == (pytest.approx(LN2), 0.5, 0)
    assert rows[-1]["loss"] < 0.6 and rows[-1]["accuracy"] == 1
    assert rows[0]["rejected_length"] > rows[0]["chosen_length"] > 1
    before, after = (evaluate(capsys, folder, pairs, role=role, reference="Instruct") for role in ("Instruct", "DPO"))
    assert (before["reward_accuracy"], after["reward_accuracy"], after["samples"]) == (0.5, 1, 16)
    assert after["margin"] > before["margin"] and result.facts().chat


@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_the_first_margin_is_zero_with_dropout_configured_and_mixed_precision(tmp_path, pairs, monkeypatch, kind):
    save_model(random_model(vocab_size=6400, **kind), tmp_path)
    align(tmp_path, pairs, max_steps=1, batch_size=3, accumulation_steps=2)  # its fp32 scores must not be reused
    monkeypatch.setattr(loop, "choose_dtype", lambda *_: torch.bfloat16)
    _, rows = align(tmp_path, pairs, dropout=0.3, max_steps=1, batch_size=3, accumulation_steps=2)
    assert (rows[0]["margin"], rows[0]["chosen_reward"]) == (0, 0)


@pytest.mark.parametrize("save_as", ["DPO", "Instruct"])
def test_the_reference_is_the_same_after_a_resume_even_without_its_cache(folder, pairs, monkeypatch, tmp_path, save_as):
    settings = {"batch_size": 3, "epochs": 2, "val_ratio": 0.2, "save_as": save_as, "learning_rate": 1e-3}
    unbroken, rows = align(shutil.copytree(folder, tmp_path / "copy"), pairs, **settings)
    with interrupted(6):
        align(folder, pairs, **settings)
    monkeypatch.setenv("XIHE_CACHE_DIR", str(tmp_path / "empty cache"))
    resumed, resumed_rows = align(folder, pairs, **settings)
    assert_same_weights(resumed, unbroken)
    assert [row["margin"] for row in resumed_rows] == [row["margin"] for row in rows]
    assert {"val_loss", "val_accuracy", "val_margin", "val_chosen_length", "val_rejected_length"} <= rows[-1].keys()


def test_the_reference_is_scored_once_and_both_sides_share_a_pass(folder, pairs, monkeypatch):
    passes, forward = [], XiheForCausalLM.hidden_states

    def counted(self, input_ids, lengths, **rest):
        passes.append((len(lengths), torch.is_grad_enabled()))
        return forward(self, input_ids, lengths, **rest)

    monkeypatch.setattr(XiheForCausalLM, "hidden_states", counted)
    monkeypatch.setattr(loop.Run, "probe", lambda *_: 0.0)  # which makes passes of its own
    align(folder, pairs, epochs=3, seed=7)
    align(folder, pairs, epochs=1, seed=7, beta=0.5)
    assert passes == [(16, False)] * 2 + [(16, True)] * 8


def test_held_out_pairs_are_scored_as_eval_model_scores_them(folder, pairs, tmp_path, capsys):
    unseen = write_rows(tmp_path / "unseen.jsonl", [{"prompt": q, "chosen": a, "rejected": "No."} for q, a in CHATS])
    _, rows = align(folder, pairs, val_path=[unseen], learning_rate=1e-3)
    scores = evaluate(capsys, folder, unseen, role="DPO", reference="Instruct", batch_size=3)
    assert rows[-1]["val_margin"] == pytest.approx(0.1 * scores["reward_margin"], rel=1e-3)
    assert rows[-1]["val_accuracy"] == scores["reward_accuracy"]


def test_a_reference_that_was_trained_again_is_refused(folder, pairs, chats, capsys):
    align(folder, pairs)
    full_sft.main(full_sft.Options(save_dir=folder, data_path=[chats], device="cpu"))
    with pytest.raises(UserError, match="no longer its reference"):
        evaluate(capsys, folder, pairs, role="DPO", reference="Instruct")
    assert "reward_margin" in evaluate(capsys, folder, pairs, role="DPO", reference="Base")


def test_eval_model_prefers_the_answers_that_were_learned(tuned, chats, tmp_path, capsys):
    rows = [{"prompt": question, "chosen": answer, "rejected": "No."} for question, answer in CHATS]
    rows[0] |= {"chosen": "No.", "rejected": CHATS[0][1]}
    scores = evaluate(capsys, tuned.save_dir, write_rows(tmp_path / "p.jsonl", rows))
    assert scores["accuracy"] == 7 / 8 and scores["margin"] > 1 and "reward_margin" not in scores
    rows[0] |= {"chosen": CHATS[0][1], "rejected": "No."}
    as_pairs, as_chats = (evaluate(capsys, tuned.save_dir, p) for p in (write_rows(tmp_path / "p.jsonl", rows), chats))
    assert (as_pairs["loss"], as_pairs["tokens"]) == (pytest.approx(as_chats["loss"], rel=1e-3), as_chats["tokens"])


def test_two_ranks_train_what_one_does(tmp_path, pairs):
    save_model(random_model(vocab_size=6400, **MOE), tmp_path)
    common = {"val_ratio": 0.06, "optimizer": "adamw", "log_interval": 100}  # one held-out pair: a rank has none
    alone, rows = align(tmp_path, pairs, batch_size=14, save_as="Alone", **common)
    run(script("dpo.py", pairs, *as_flags(common | {"save_dir": tmp_path, "batch_size": 7, "device": "cpu"}), ranks=2))
    together = read_metrics(alone.as_role("DPO").run_dir)
    for key in ("loss", "margin", "chosen_length", "val_margin", "balance"):
        assert together[-1][key] == pytest.approx(rows[-1][key], abs=1e-4)


def test_it_starts_from_a_mergeable_adapter_and_from_no_other(folder, chats, pairs):
    adapter = train_adapter(folder, chats, "qlora", learning_rate=1e-2)
    result, rows = align(folder, pairs, peft_method="qlora", learning_rate=1e-7)
    assert rows[0]["loss"] == pytest.approx(LN2)
    torch.testing.assert_close(weights_of(result), adapter.merged().state_dict(), atol=1e-5, rtol=0)
    train_adapter(folder, chats, "prefix")
    with pytest.raises(UserError, match="virtual tokens"):
        align(folder, pairs, peft_method="prefix")


@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_trl_dpo_follows_the_native_run_and_its_result_chats(tmp_path, pairs, capsys, kind):
    model = random_model(vocab_size=6400, **kind)
    export(model, save_model(model, tmp_path), tmp_path / "hf", "auto", "bfloat16")
    save_model(model, tmp_path)  # now rounded as the export is
    common = {
        "batch_size": 16,
        "epochs": 3,
        "learning_rate": 1e-4,
        "val_path": [pairs],
        "log_interval": 1,
        "device": "cpu",
    }
    _, native = align(tmp_path, pairs, optimizer="adamw", weight_decay=0.0, aux_loss_alpha=0.0, **common)
    trl_dpo.main(trl_dpo.Options(save_dir=tmp_path, model_path=str(tmp_path / "hf"), data_path=[pairs], **common))
    theirs = read_metrics(tmp_path / "runs" / "hf-TRL-DPO")
    assert [row["loss"] for row in theirs] == pytest.approx([LN2, *(row["loss"] for row in native[1:])], abs=2e-3)
    assert theirs[-1]["val_margin"] == pytest.approx(native[-1]["val_margin"], rel=0.02)

    result = tmp_path / "trl" / "hf-TRL-DPO"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(result)  # in fp32, or the small steps would be lost
    assert torch.equal(loaded.model.norm.weight, load_file(result / "model.safetensors")["model.norm.weight"])
    assert loaded.dtype == torch.float32 and json.loads((result / "config.json").read_text())["rope_theta"] == 1e6
    capsys.readouterr()
    chat.main(chat.Options(model_path=str(result), prompt="Hi", max_new_tokens=4, seed=0))
    assert capsys.readouterr().out.strip()
