"""Multiple choice by likelihood: the model's answer is the option that it finds likeliest after the question."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from xihe.base.console import progress_bar
from xihe.base.devices import device_of
from xihe.data.batch import Batch, Sample, in_batches
from xihe.data.choices import is_multiple_choice
from xihe.data.formats import UnknownColumns, read_rows
from xihe.data.records import BadRow
from xihe.data.tokenizer import Tokenizer
from xihe.data.values import named
from xihe.evaluation.questions import Question, first_number, parse_question
from xihe.evaluation.task import Entry, Scores, Task, chance_scores, count_fitting, loss_scores, read_entry
from xihe.model import XiheForCausalLM
from xihe.store.seen import question_hashes
from xihe.training.objective import token_losses


def holds_choices(path: Path) -> bool:
    with suppress(UnknownColumns):
        for row in islice(read_rows(path), 10):
            with suppress(BadRow):
                if is_multiple_choice(named(row.value)):
                    return True
    return False


def option_samples(question: Question, tokenizer: Tokenizer) -> list[Sample]:
    """As in lm-eval, an option's tokens are those that it adds to the prompt's, and spaces between go with it."""
    prompt = tokenizer.text_prompt(question.prompt.rstrip())
    added = [tokenizer.text_prompt(f"{question.prompt} {option}")[len(prompt) :] for option in question.options]
    return [(np.array(prompt + tokens), np.arange(len(prompt + tokens)) >= len(prompt)) for tokens in added]


class Choices(Task):
    """Every model gets the same plain text, with no chat template. The loss is that of the right options."""

    can_rule_out = False  # a question reaches training inside a document, or joined to its options

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        read: list[Question] = []
        skipped = 0
        for path in entry.files:  # each has its own way to count options
            parse = partial(parse_question, style=entry.options.choice_style, first=first_number(path))
            questions, bad = read_entry(replace(entry, files=[path]), (), parse)
            read += questions
            skipped += bad
        read = [read[row] for row in entry.subset(len(read))]
        self.hashes = question_hashes([question.text for question in read])[:, None]
        self.questions: list[Question] = []
        self.samples: list[Sample] = []  # one for each option
        for question in read:
            samples = option_samples(question, entry.tokenizer)
            if max(len(tokens) for tokens, _ in samples) - 1 <= entry.max_seq_len:
                self.questions.append(question)
                self.samples += samples
        self.counts = count_fitting(entry, "choice", len(read), len(self.questions), skipped)
        self.lengths = [int(is_target.sum()) for _, is_target in self.samples]
        self.starts = np.cumsum([0, *(len(question.options) for question in self.questions)])[:-1]

    @torch.no_grad()
    def log_likelihoods(self, model: XiheForCausalLM) -> list[np.ndarray]:
        """Of each question's options, summed over their tokens."""
        device, sums = device_of(model), []
        batches = in_batches(range(len(self.samples)), self.entry.batch_size)
        for rows in progress_bar(iterable=batches, desc="scoring", unit=" batches"):
            batch = Batch.pack([self.samples[row] for row in rows]).to(device)
            per_token = -token_losses(model, batch)[0].cpu()
            sums += [option.sum().item() for option in per_token.split([self.lengths[row] for row in rows])]
        return np.split(np.array(sums), self.starts[1:])

    def score(self, model: XiheForCausalLM, chat: bool) -> Scores:
        nats, tokens, size, right, right_per_character, chance = 0.0, 0, 0, 0, 0, 0.0
        for (*_, options, answer), start, found in zip(
            self.questions, self.starts, self.log_likelihoods(model), strict=True
        ):
            nats -= float(found[answer])
            tokens += self.lengths[start + answer]
            size += len(f" {options[answer]}".encode())
            right += int(found.argmax() == answer)
            right_per_character += int((found / [len(option) for option in options]).argmax() == answer)
            chance += 1 / len(options)
        count = len(self.questions)
        scores = {"accuracy": right / count, "accuracy_norm": right_per_character / count}
        return loss_scores(nats / tokens, tokens, size) | scores | chance_scores(right / count, count, chance / count)
