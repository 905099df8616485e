"""GRPO (Shao et al., 2024): answer each question several times, and favour the answers that beat their group.

    advantage = (reward - the group's mean) / the group's standard deviation
    loss = -advantage x log p(token), averaged over all the answer tokens of an update

Answers are trained on once, by the very model that made them, so PPO's ratio is 1 and there is nothing to clip.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xihe.base.console import advice, log
from xihe.base.errors import UserError
from xihe.data.batch import Batch
from xihe.data.tokenizer import Tokenizer
from xihe.inference.batch import Reply
from xihe.objectives.rollouts import Prompt, Rollout, Rollouts
from xihe.scoring.rewards import Answer, Reward
from xihe.training.objective import Loss, Metric, Objective, StepStats, token_losses
from xihe.training.updates import Update

PATIENCE, NEARLY_ALL = 12, 0.95  # a run ends when this share of the groups has tied, over so many updates
FEWEST_GROUPS = 96  # among those updates


@dataclass(frozen=True)
class AdvantageBatch(Batch):
    advantages: Tensor  # [targets] each token has its answer's


@dataclass(frozen=True)
class GRPO:
    temperature: float  # the answers were drawn from the logits divided by it, so that is the policy to improve
    beta: float = 0.0
    reference: Any = None  # the model as it started, if beta is not 0

    def __call__(self, model: nn.Module, batch: AdvantageBatch) -> Loss:
        losses, balance = token_losses(model, batch, self.temperature)  # -log p
        ratio = (losses.detach() - losses).exp()  # 1, with the gradient of log p
        total, metrics = -(ratio * batch.advantages).sum(), {}
        if self.beta:
            with torch.no_grad():
                reference_losses, _ = token_losses(self.reference, batch, self.temperature)
            gap = losses - reference_losses  # log p_reference - log p
            kl = (ratio * (gap.exp() - gap - 1)).sum()  # Schulman's estimate, which is never negative
            total, metrics = total + self.beta * kl, {"kl": Metric(kl, len(losses))}
        return Loss(total, len(losses), balance, metrics)


def group_rewards(
    reward: Reward, tokenizer: Tokenizer, prompts: Sequence[Prompt], groups: Sequence[Sequence[Reply]], *progress: int
) -> tuple[np.ndarray, np.ndarray]:
    """[groups, answers] the rewards, and [groups, answers, functions] their parts.

    An answer that was cut off earns nothing. Where rewards are negative, it gets the lowest of its group.
    """
    answers = [
        Answer(prompt.question, tokenizer.decode(reply.tokens), reply.tokens)
        for prompt, group in zip(prompts, groups, strict=True)
        for reply in group
    ]
    parts = reward(answers, *progress).reshape(len(groups), len(groups[0]), -1)
    is_cut_off, totals = (
        np.array([[reply.finish == "length" for reply in group] for group in groups]),
        parts.sum(axis=2),
    )
    return np.where(is_cut_off, totals.min(axis=1, keepdims=True).clip(max=0), totals), parts


def advantages(rewards: np.ndarray) -> np.ndarray:
    """[groups, answers]. Exactly zero in a group that ties."""
    scaled = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4)
    return scaled * (np.ptp(rewards, axis=1, keepdims=True) > 0)


class GroupUpdates(Rollouts):
    def __init__(self, reward: Reward, trains_ties: bool, *arguments: Any) -> None:
        """A group that ties has no advantages. `trains_ties` is for a KL term, which applies to it all the same."""
        super().__init__(*arguments)
        self.reward, self.trains_ties = reward, trains_ties

    def judge(self, prompts: list[Prompt], groups: list[list[Rollout]], step: int) -> dict[str, Metric]:
        replies = [[rollout.reply for rollout in group] for group in groups]
        progress = max(step - 1, 0), self.plan.steps
        rewards, parts = group_rewards(self.reward, self.policy.tokenizer, prompts, replies, *progress)
        for group, earned, relative in zip(groups, rewards, advantages(rewards), strict=True):
            for rollout, reward, advantage in zip(group, earned.tolist(), relative.tolist(), strict=True):
                rollout.reward, rollout.advantage = reward, advantage
                rollout.is_trained = self.trains_ties or bool(relative.any())
        sums = {"reward": rewards.mean(axis=1), "reward_std": rewards.std(axis=1, ddof=1)}
        if len(self.reward.names) > 1:
            names = [f"reward_{name.rpartition(':')[2]}" for name in self.reward.names]
            sums |= zip(names, parts.mean(axis=1).T, strict=True)
        sums["tied"] = np.ptp(rewards, axis=1) == 0
        sums |= {f"reward/{name}": np.array(values) for name, values in self.reward.logged.items()}
        return {name: Metric(float(values.sum()), len(values)) for name, values in sums.items()}

    def validate(self, model: nn.Module, objective: Objective) -> dict[str, float]:
        """The reward says more than the loss would."""
        return self.roll_out("validation")[1].means()

    def pack(self, rollouts: list[Rollout]) -> AdvantageBatch:
        per_token = torch.tensor([rollout.advantage for rollout in rollouts for _ in rollout.reply.tokens])
        return AdvantageBatch.pack([rollout.sample() for rollout in rollouts], advantages=per_token)

    def updates(self, first_step: int) -> Iterator[Update]:
        if self.state.get("reward", self.reward.fingerprint) != self.reward.fingerprint:  # to mend a crash, perhaps
            log("The reward's file was edited since this run began, so earlier and later rewards may not compare.")
        self.state["reward"] = self.reward.fingerprint
        return super().updates(first_step)

    def update_of(self, rollouts: list[Rollout], stats: StepStats) -> Update:
        update = super().update_of(rollouts, stats)
        earned = [*self.state.get("range", []), *(rollout.reward or 0.0 for rollout in rollouts)]
        self.state["range"] = [min(earned), max(earned)]
        self._watch_for_ties(update.step, stats.means())
        return update

    def _watch_for_ties(self, step: int, means: dict[str, float]) -> None:
        patience = max(PATIENCE, FEWEST_GROUPS // self.plan.global_batch_size)
        earlier = [one for one in self.state.get("recent", []) if one["step"] < step]
        recent = self.state["recent"] = [*earlier, means | {"step": step}][-patience:]
        tied, cut_off, reward = (float(np.mean([one[key] for one in recent])) for key in ("tied", "cut_off", "reward"))
        if tied < NEARLY_ALL:
            return
        problem = f"in {tied:.0%} of the groups of the last {len(recent)} update(s), all answers had the same reward"
        cause = self._why_they_tie(cut_off, reward)
        if step == self.plan.steps:
            log(f"There was little to learn from: {problem}. {cause}")
        elif step == patience and tied == 1:
            raise UserError(f"there is nothing to learn from: {problem}. {cause}")
        elif len(recent) == patience:
            log(f"Stopping after update {step}: {problem}. {cause}")
            self.plan.end_at(step)

    def _why_they_tie(self, cut_off: float, reward: float) -> str:
        if cut_off > 0.5:
            return (
                f"{cut_off:.0%} of the answers were cut off at {self.policy.max_new_tokens} tokens, and earned nothing."
                + advice(" Raise --max_new_tokens, or first teach short answers with full_sft.py.")
            )
        lowest, highest = self.state["range"]  # of any answer so far
        if reward > ((lowest + highest) / 2 if highest > lowest else 0):
            return f"They earn {reward:.2f}, so the task is too easy for the model as it is. Give it harder questions."
        return f"They earn {reward:.2f}, so the task is too hard, or the reward does not tell answers apart." + advice(
            " Read samples.jsonl in the run's folder. Try easier questions, a higher --num_generations, or SFT first."
        )
