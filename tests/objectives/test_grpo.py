import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import xihe
from benchmarks.peers.models import stock_tokenizer, stock_with_weights
from tests.support import (
    MOE,
    as_flags,
    assert_same_weights,
    column,
    interrupted,
    random_model,
    record,
    run,
    save_model,
    script,
    write_rows,
)
from xihe.base.errors import UserError
from xihe.convert.families import choose_shell, to_hf_tensors
from xihe.data.questions import Question
from xihe.data.records import Chat, Turn
from xihe.inference.batch import Reply
from xihe.objectives import grpo, rollouts
from xihe.objectives.grpo import GRPO, GroupUpdates, group_rewards
from xihe.objectives.rollouts import Policy, Prompt, Rollout
from xihe.scoring.rewards import Reward, RewardOptions
from xihe.store.checkpoint import Checkpoint
from xihe.store.runs import SampleLog
from xihe.training.options import TrainOptions

REWARDS = """
def short(completions, **_):
    return [-len(text) for text in completions]

def logs(completions, log_metric, log_extra, **_):
    log_extra("length", list(map(len, completions)))
    log_metric("answers", len(completions))
    log_metric("answers", 0)
    return short(completions)

def always(completions, worth):
    return worth

def by_script(completion_ids, earns):
    return [row[len(ids) - 2] for ids, row in zip(completion_ids, earns)]
"""


@pytest.fixture
def rewards(tmp_path):
    (path := tmp_path / "rewards.py").write_text(REWARDS)
    return path


def stopping_model(**config):
    """About every third token that it says is a stop."""
    model = random_model(vocab_size=6400, tie_word_embeddings=False, **config)
    with torch.no_grad():
        model.embed_tokens.weight[:, 0] = 3
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[2] = 0
        model.lm_head.weight[2, 0] = 3.2
    return model


@pytest.fixture
def settings(tmp_path, rewards):
    save_model(stopping_model(), tmp_path / "out")
    data = write_rows(tmp_path / "q.jsonl", [{"prompt": f"Question {n}", "worth": 1} for n in range(12)])
    flags = {"save_dir": tmp_path / "out", "data_path": data, "reward": f"{rewards}:short", "device": "cpu"}
    return flags | {"batch_size": 3, "num_generations": 4, "max_new_tokens": 12, "log_interval": 1, "val_ratio": 0.25}


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_the_loss_and_gradient_equal_trls(beta, tmp_path, rewards, monkeypatch):
    import datasets
    import transformers
    import trl

    saved, start = (save_model(random_model(seed, vocab_size=6400), tmp_path / str(seed)) for seed in (0, 1))
    tokenizer, temperature = saved.tokenizer(), 0.8
    earns = [[1.0, 0.0, 0.5, 0.0], [1.0] * 4, [0.0, 0.0, 3.0, 0.0]]  # the second group ties
    texts, stop = ["One?", "Two and two?", "三？"], tokenizer.end_of_text
    prompts = [tokenizer.encode(text) for text in texts]

    def answers(prompt):
        return [[*range(prompt[0] % 90 + 9, prompt[0] % 90 + 10 + at), stop] for at in range(4)]

    ours, options = saved.load().train(), TrainOptions(data_path=[], batch_size=3, dry_run=True)
    train = [
        Prompt(Question(Chat((Turn("user", text),)), (), {"earns": row}, False), ids)
        for text, row, ids in zip(texts, earns, prompts, strict=True)
    ]
    reward = Reward(RewardOptions(reward=[f"{rewards}:by_script"]), [one.question for one in train])
    policy = Policy(ours, tokenizer, True, torch.float32, 8, temperature, 4)
    source = GroupUpdates(reward, beta > 0, policy, train, [], options, saved)
    source._answer = lambda asked, _: [
        [Rollout(Reply(p.tokens, ids, "stop")) for ids in answers(p.tokens)] for p in asked
    ]
    monkeypatch.setattr(rollouts, "TOKENS_PER_BATCH", 20)
    update, objective = next(source.updates(1)), GRPO(temperature, beta, start.load())
    loss = sum(objective(ours, batch).total for batch in update.batches) / update.num_targets
    loss.backward()
    assert len(update.batches) > 1 and update.num_samples == (12 if beta else 8)

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [answers(ids)[at % 4] for at, ids in enumerate(prompt_ids)], None, None

    found = {}

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.update({name: weight.grad.clone() for name, weight in model.named_parameters()})

    theirs = stock_with_weights(saved)
    stock_with_weights(start).save_pretrained(tmp_path / "reference")
    theirs.config._name_or_path = str(tmp_path / "reference")  # where trl loads its reference from
    arguments = {"per_device_train_batch_size": 12, "num_generations": 4, "temperature": temperature, "max_steps": 1}
    arguments |= {"use_cpu": True, "bf16": False, "max_grad_norm": 1e9, "report_to": "none", "save_strategy": "no"}
    trainer = Trainer(
        theirs,
        lambda completion_ids, earns, **_: [row[len(ids) - 2] for ids, row in zip(completion_ids, earns, strict=True)],
        trl.GRPOConfig(str(tmp_path / "trl"), beta=beta, **arguments),
        datasets.Dataset.from_dict({"prompt": texts, "earns": earns}),
        processing_class=stock_tokenizer(saved),
        callbacks=[Watcher()],
    )
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-5) and abs(loss.item()) > 0.01
    gradients = {name: weight.grad for name, weight in ours.named_parameters()}
    torch.testing.assert_close(
        to_hf_tensors(choose_shell("auto", ours.config), ours.config, gradients), found, rtol=1e-4, atol=1e-5
    )


def test_a_cut_off_answer_earns_nothing_and_never_beats_its_group(rewards, tokenizer):
    question = Question(Chat((Turn("user", "?"),)), ("7",), {}, False)
    group = [
        Reply([1], tokenizer.encode(text), finish) for text, finish in [("7", "stop"), ("7", "length"), ("a 8", "stop")]
    ]
    for name, expected in [("number", [1, 0, 0]), (f"{rewards}:short", [-1, -3, -3])]:
        reward = Reward(RewardOptions(reward=[name]), [question])
        assert group_rewards(reward, tokenizer, [Prompt(question, [1])], [group])[0].tolist() == [expected]


def test_advantages_are_exactly_zero_in_a_tie():
    assert grpo.advantages(np.array([[0.1] * 3, [0, 1, 2]])).tolist() == [[0] * 3, pytest.approx([-1, 0, 1], abs=1e-3)]


@pytest.mark.parametrize("more", [{"learning_rate": 3e-3}, {"lora": True, "learning_rate": 3e-2, "beta": 0.01}])
@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_the_held_out_reward_rises_and_the_result_can_be_used(settings, more, kind, tmp_path, capsys):
    save_model(stopping_model(**kind), folder := tmp_path / "own")
    result = xihe.grpo(**settings | more | {"save_dir": folder, "max_steps": 10, "eval_interval": 5})
    held_out = column(result.target, "val_reward")
    assert len(held_out) == 3 and held_out[-1] > held_out[0] / 2 and held_out[0] < -2
    assert record(result.target)["best_val_reward"] == max(held_out[1:])
    assert all(f"val_{name}" in result.metrics for name in ("reward_std", "tied", "cut_off", "length", "entropy"))
    assert "batch 1/10  reward " in capsys.readouterr().err

    role = "LoRA-GRPO" if more.get("lora") else "GRPO"
    xihe.eval_model(save_dir=folder, role=role, prompts=settings["data_path"], report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "answered in training" in page and 'aria-label="Reward of' in page


@pytest.mark.parametrize("lora", [False, True])
def test_an_interrupted_run_resumes_exactly(settings, lora):
    settings |= {"max_steps": 6, "learning_rate": 1e-3, "lora": lora, "eval_interval": 2}
    whole = xihe.grpo(**settings, save_as="Whole").target
    with interrupted(3):
        xihe.grpo(**settings)
    resumed = xihe.grpo(**settings).target
    assert record(resumed)["resumed_at"]
    weights = [torch.load(one.weights_path) for one in (whole, resumed)]
    torch.testing.assert_close(*(one.get("weights", one) for one in weights), rtol=0, atol=0)
    assert SampleLog(whole.run_dir).read() == SampleLog(resumed.run_dir).read() != []
    assert column(whole, "reward") == column(resumed, "reward")


def test_two_ranks_equal_one(settings):
    settings |= {"max_steps": 3, "learning_rate": 1e-4, "batch_size": 4}
    one = xihe.grpo(**settings).target
    run(script("grpo.py", *as_flags(settings | {"batch_size": 2, "save_as": "Two"}), ranks=2))
    two = one.as_role("Two")
    for name in ("reward", "length", "val_reward", "loss"):
        assert column(two, name) == pytest.approx(column(one, name), abs=1e-5)
    assert_same_weights(one, two, tolerance=1e-5)


@pytest.mark.parametrize(
    ("worth", "more", "cause"),
    [(0, {}, "too hard"), (1, {"max_new_tokens": 60}, "too easy"), (1, {"temperature": 50}, "cut off at 12 tokens")],
)
def test_a_run_whose_groups_all_tie_stops_and_says_why(settings, rewards, worth, more, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "FEWEST_GROUPS", 1)
    monkeypatch.setattr(grpo, "PATIENCE", 3)
    monkeypatch.setattr(GRPO, "__call__", lambda *_: pytest.fail("a tie needs no pass"))
    write_rows(tmp_path / "q.jsonl", [{"prompt": f"Question {n}", "worth": worth} for n in range(12)])
    with pytest.raises(UserError, match=f"nothing to learn from.*{cause}"):
        xihe.grpo(**settings | more | {"reward": f"{rewards}:always", "max_steps": 50})
    assert not Checkpoint(settings["save_dir"], "Random", "GRPO").weights_path.exists()


@pytest.mark.parametrize("most", [1, 0.1])
def test_a_run_that_has_learned_its_task_ends_early_and_is_saved(settings, monkeypatch, capsys, rewards, most):
    monkeypatch.setattr(grpo, "FEWEST_GROUPS", 1)
    monkeypatch.setattr(grpo, "PATIENCE", 3)
    rewards.write_text(f"def empty(completions, **_): return [{most} * (not text) for text in completions]")
    result = xihe.grpo(**settings | {"reward": f"{rewards}:empty", "max_steps": 200, "learning_rate": 1e-2})
    assert result.steps < 100 and record(result.target)["status"] == "finished"
    assert result.metrics["val_reward"] > 0.9 * most
    assert "too easy" in capsys.readouterr().err and not result.target.resume_path.exists()


def test_what_a_reward_logs_is_averaged_into_the_runs_metrics(settings, rewards):
    metrics = xihe.grpo(**settings | {"reward": f"{rewards}:logs", "max_steps": 2, "batch_size": 2}).metrics
    assert (metrics["reward/answers"], metrics["val_reward/answers"]) == (2 * 4 / 2, 3 * 4 / 2)


def test_a_run_too_short_to_be_stopped_says_that_its_groups_tied(settings, rewards, capsys):
    xihe.grpo(**settings | {"reward": f"{rewards}:always", "max_steps": 2, "temperature": 50})
    assert "little to learn from: in 100% of the groups of the last 2 update(s)" in capsys.readouterr().err


def test_a_run_resumes_once_its_reward_is_mended(settings, rewards, capsys):
    source = "def short(completions, trainer_state):\n    return [-len(text) / (%s) for text in completions]"
    settings |= {"max_steps": 4, "save_interval": 2}
    rewards.write_text(source % "trainer_state.global_step < 3")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        xihe.grpo(**settings)
    with pytest.raises(UserError, match="--reward_weights: was None"):
        xihe.grpo(**settings, reward_weights=2)
    rewards.write_text(source % "1")
    assert record(xihe.grpo(**settings).target)["resumed_at"] == [2] and "was edited" in capsys.readouterr().err


def test_the_context_grows_no_further_than_questions_and_answers_can_reach(settings):
    assert xihe.grpo(**settings, max_steps=1).target.facts().max_seq_len == 128
    assert 200 < xihe.grpo(**settings | {"max_new_tokens": 200}, max_steps=1).target.facts().max_seq_len < 220


def test_each_line_of_a_text_file_has_itself_as_its_column(settings, rewards, tmp_path):
    (path := tmp_path / "q.txt").write_text("Why?\nHow so?\n")
    rewards.write_text("def short(prompts, text): return [float(a == b) for a, b in zip(prompts, text)]")
    more = {"data_path": path, "val_ratio": 0, "max_new_tokens": 60}
    assert xihe.grpo(**settings | more).metrics["reward"] == 1


def test_a_dry_run_writes_nothing(settings, capsys):
    before = sorted(settings["save_dir"].rglob("*"))
    xihe.grpo(**settings, dry_run=True)
    assert sorted(settings["save_dir"].rglob("*")) == before and "Expected:" in capsys.readouterr().out


def test_a_model_that_continues_text_stays_one(settings, tmp_path):
    save_model(stopping_model(), tmp_path / "base", chat=False)
    target = xihe.grpo(**settings | {"save_dir": tmp_path / "base", "init_from": "Base", "max_steps": 1}).target
    assert not target.facts().chat


def test_on_policy_distillation_lowers_the_reverse_kl(settings):
    teacher = replace(Checkpoint(settings["save_dir"], "Random", "Instruct"), name="Teacher")
    source = save_model(random_model(seed=1, vocab_size=6400), settings["save_dir"].parent / "other")
    for path in source.save_dir.glob("Random-*"):
        path.replace(teacher.save_dir / path.name.replace("Random", "Teacher"))
    flags = {name: settings[name] for name in ("save_dir", "data_path", "max_new_tokens", "val_ratio", "batch_size")}
    result = xihe.distillation(
        **flags, model_name="Random", teacher_name="Teacher", on_policy=True, max_steps=12, learning_rate=5e-3
    )
    assert result.target.role == "Distill-OnPolicy"
    assert result.metrics["val_loss"] < 0.8 * record(result.target)["initial_val_loss"]
    default = xihe.distillation(**flags, model_name="Random", teacher_name="Teacher", on_policy=True, max_steps=1)
    assert record(default.target)["settings"]["--learning_rate"] == pytest.approx(1e-4)


def test_reverse_kl_as_torch_distributions_gives_it():
    from xihe.objectives.distillation import reverse_kl

    student, teacher = (torch.randn(5, 9, requires_grad=True) for _ in range(2))
    expected = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x) for x in (student, teacher))
    )
    found = reverse_kl(student, teacher, 1.0)
    torch.testing.assert_close(found, expected.sum())
    torch.testing.assert_close(*(torch.autograd.grad(x, student) for x in (found, expected.sum())))


def test_pairs_from_mistakes_continue_and_train_dpo(settings, tmp_path):
    flags = {name: settings[name] for name in ("save_dir", "data_path", "reward", "max_new_tokens")}
    whole = xihe.prepare_pairs(**flags, output_path=tmp_path / "whole.jsonl").read_text(encoding="utf-8")
    xihe.prepare_pairs(**flags, output_path=tmp_path / "pairs.jsonl", max_samples=5)
    path = xihe.prepare_pairs(**flags, output_path=tmp_path / "pairs.jsonl")
    rows = list(map(json.loads, whole.split("\n")[:-1]))
    assert path.read_text(encoding="utf-8") == whole and len(rows) > 8
    assert all(len(row["chosen"][0]["content"]) <= len(row["rejected"][0]["content"]) for row in rows)
    with pytest.raises(UserError, match="another reward"):
        xihe.prepare_pairs(**flags, output_path=path, reward_weights=-1)
    assert xihe.dpo(path, save_dir=settings["save_dir"], max_steps=1).steps == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_rank": 4}, "add --lora"),
        ({"parallel": "fsdp"}, "neither"),
        ({"max_seq_len": 14}, "every question takes"),
    ],
)
def test_flags_that_cannot_work_are_refused(settings, flags, message):
    with pytest.raises(UserError, match=message):
        xihe.grpo(**settings | flags)
