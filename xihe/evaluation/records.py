"""Documents, chats and preference pairs: the data that the stages train on, as dataset.py loads it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xihe.batch import in_batches
from xihe.evaluation.loss import mean_loss
from xihe.evaluation.preference import preference_scores
from xihe.evaluation.seen import record_hashes
from xihe.evaluation.task import COUNTS, Entry, Scores, Task, chance_scores, loss_scores
from xihe.interfaces import LanguageModel
from xihe.preference.scores import score
from xihe.training.objective import next_token_loss


class Records(Task):
    """The loss on a document's tokens, or on a chat's answers."""

    def __init__(self, entry: Entry, data: Any) -> None:
        self.entry, self.data = entry, data
        summary, scored = data.summary(), data.chosen if data.kind == "pair" else data
        self.counts = {key: summary[key] for key in COUNTS}
        self.hashes = np.concatenate([record_hashes(file) for file in scored.files]).reshape(summary["rows"], -1)
        self.tokens = scored.summary()["supervised_tokens"]
        sizes = np.array([len(text) for text in entry.tokenizer.token_bytes])  # an end token adds no bytes
        samples = (scored[index] for index in range(len(scored)))
        self.size = sum(int(sizes[tokens[is_target]].sum()) for tokens, is_target in samples)

    def score(self, model: LanguageModel, chat: bool) -> Scores:
        loss = mean_loss(model, self.data, next_token_loss, self.entry.options.batch_size)
        return loss_scores(loss, self.tokens, self.size)


class Preferences(Records):
    """How often the chosen answer is preferred. The loss is that of the chosen answers."""

    reference: Tensor | None = None  # the `log_probs` of the --reference model

    def log_probs(self, model: LanguageModel) -> Tensor:
        return score(model, self.data, in_batches(range(len(self.data)), self.entry.options.batch_size)).cpu()

    def score(self, model: LanguageModel, chat: bool) -> Scores:
        pairs, log_probs = self.data, self.log_probs(model)
        scores = loss_scores(-log_probs[0].double().sum().item() / self.tokens, self.tokens, self.size)
        lengths = torch.tensor(np.stack([side.samples["targets"] for side in (pairs.chosen, pairs.rejected)]))
        scores |= preference_scores(log_probs, lengths, self.reference)
        return scores | chance_scores(scores["accuracy"], len(pairs), 0.5)
