"""Documents, chats and preference pairs: the data that the stages train on, as dataset.py loads it."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from xihe.base.console import log
from xihe.data.batch import Batch, in_batches
from xihe.dataset import Dataset, Pairs
from xihe.evaluation.task import COUNTS, Entry, Scores, Task, chance_scores, loss_scores
from xihe.model import Packing, XiheForCausalLM
from xihe.objectives.dpo import num_correct, pair_log_probs
from xihe.training.objective import Loss, Metric, evaluate, next_token_loss, token_losses

FIRST_STRETCH = 128  # tokens. Each further one ends at twice the position


class LossByPosition:
    """All stretches are of the same samples: those that reach the last. Short documents may be easier or harder."""

    def __init__(self, longest: int) -> None:
        ends = [FIRST_STRETCH << doublings for doublings in range(16) if FIRST_STRETCH << doublings < longest]
        self.edges = [0, *ends, int(longest)]

    def __call__(self, model: XiheForCausalLM, batch: Batch) -> Loss:
        losses, packing = token_losses(model, batch)[0], Packing(batch.lengths, batch.targets.device)
        is_long = packing.sizes[packing.sample] > self.edges[-2]
        positions = torch.where(is_long, packing.positions, -1)[batch.target_at]
        stretches = {f"{a + 1}-{b}": losses[(a <= positions) & (positions < b)] for a, b in pairwise(self.edges)}
        return Loss(losses.sum(), len(losses), None, {key: Metric(x.sum(), len(x)) for key, x in stretches.items()})


class Records(Task):
    """The loss on a document's tokens, or on a chat's answers."""

    def __init__(self, entry: Entry, data: Dataset | Pairs) -> None:
        if entry.options.max_samples:
            data = data.select(entry.subset(len(data)))
        self.entry, self.data = entry, data
        summary, scored = data.summary(), data.chosen if isinstance(data, Pairs) else data
        self.counts = {key: summary[key] for key in COUNTS}
        self.hashes = np.concatenate([file.record_hashes() for file in scored.files]).reshape(summary["rows"], -1)
        self.tokens = scored.summary()["supervised_tokens"]
        sizes = np.array([len(text) for text in entry.tokenizer.token_bytes])  # an end token adds no bytes
        samples = (scored[index] for index in range(len(scored)))
        self.size = sum(int(sizes[tokens[is_target]].sum()) for tokens, is_target in samples)
        self.by_position = None
        if entry.options.by_position and data.kind == "text":
            lengths = data.samples["length"]
            self.by_position = LossByPosition(lengths.max())
            log(
                f"The loss by position is of {(lengths > self.by_position.edges[-2]).sum():,} of {len(data):,} "
                f"samples. To see past token {lengths.max():,}, it needs longer documents or a higher --max_seq_len."
            )

    def score(self, model: XiheForCausalLM, chat: bool) -> Scores:
        means = evaluate(model, self.data, self.by_position or next_token_loss, self.entry.batch_size)
        scores = loss_scores(means.pop("loss"), self.tokens, self.size)
        return scores | ({"loss_by_position": means} if self.by_position else {})


def preference_scores(log_probs: Tensor, lengths: Tensor, reference: Tensor | None) -> dict[str, float]:
    """All are [2, pairs]: chosen, then rejected. Margins are in nats."""
    margins = {"": log_probs / lengths}  # per token, or the shorter answer would nearly always win
    if reference is not None:
        margins["reward_"] = log_probs - reference  # what DPO trains, before beta
    scores = {}
    for prefix, (chosen, rejected) in margins.items():
        scores[f"{prefix}accuracy"] = num_correct(chosen - rejected).item() / len(chosen)
        scores[f"{prefix}margin"] = (chosen - rejected).mean().item()
    return scores


class Preferences(Records):
    """How often the chosen answer is preferred. The loss is that of the chosen answers."""

    data: Pairs
    reference: Tensor | None = None  # the `log_probs` of the --reference model

    def log_probs(self, model: XiheForCausalLM) -> Tensor:
        batches = in_batches(range(len(self.data)), self.entry.batch_size)
        return pair_log_probs(model, self.data, batches).cpu()

    def score(self, model: XiheForCausalLM, chat: bool) -> Scores:
        pairs, log_probs = self.data, self.log_probs(model)
        scores = loss_scores(-log_probs[0].double().sum().item() / self.tokens, self.tokens, self.size)
        lengths = torch.tensor(np.stack([side.samples["targets"] for side in (pairs.chosen, pairs.rejected)]))
        scores |= preference_scores(log_probs, lengths, self.reference)
        return scores | chance_scores(scores["accuracy"], len(pairs), 0.5)
