"""Multiple choice by likelihood: the model's answer is the option that it finds likeliest after the question."""

import re
import unicodedata
from functools import partial
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
import torch

from xihe.base.console import progress_bar
from xihe.base.devices import device_of
from xihe.data.batch import Batch, Sample, in_batches
from xihe.data.records import BadRow
from xihe.data.values import as_text, named
from xihe.evaluation.task import Entry, Scores, Task, chance_scores, count_fitting, loss_scores, read_entry
from xihe.model import XiheForCausalLM
from xihe.store.seen import question_hashes
from xihe.training.objective import token_losses

CHOICE_LAYOUTS = [("question", "a", "b"), ("premise", "choice1", "choice2")]  # CMMLU, XCOPA
_CONNECTORS = {"cause": ("because", "因为"), "effect": ("therefore", "所以")}


class Question(NamedTuple):
    text: str  # as the file has it
    prompt: str
    options: list[str]  # each follows the prompt after a space, as in lm-eval
    answer: int


def _field(row: dict[str, Any], key: str) -> str:
    if not (text := as_text(row.get(key), key).strip()):
        raise BadRow(f'"{key}" is empty')
    return text


def _one_of(row: dict[str, Any], key: str, allowed: list[str]) -> int:
    value = unicodedata.normalize("NFKC", _field(row, key)).lower()  # a Chinese keyboard types a full-width Ａ
    if value not in (lowered := [name.lower() for name in allowed]):
        raise BadRow(f'"{key}" must be one of {", ".join(allowed)}, but is {row[key]!r:.40}')
    return lowered.index(value)


def _is_chinese(text: str) -> bool:
    return bool(re.search("[\u4e00-\u9fff]", text))


def _lettered(row: dict[str, Any], style: str) -> Question:
    letters = ["A", "B"]
    for letter in ascii_uppercase[2:]:
        if letter.lower() not in row:
            break
        letters.append(letter)
    while len(letters) > 2 and row[letters[-1].lower()] == "":  # a row with fewer options than its table
        letters.pop()
    text, options = _field(row, "question"), [_field(row, letter.lower()) for letter in letters]
    cue, answer = "答案：" if _is_chinese(text) else "Answer:", _one_of(row, "answer", letters)
    if style == "text":
        return Question(text, f"{text}\n{cue}", options, answer)
    listed = "".join(f"{letter}. {option}\n" for letter, option in zip(letters, options, strict=True))
    return Question(text, f"{text}\n{listed}{cue}", letters, answer)


def _cause_or_effect(row: dict[str, Any]) -> Question:
    """Premise and option become one sentence."""
    text, options = _field(row, "premise"), [_field(row, key) for key in ("choice1", "choice2")]
    connector = list(_CONNECTORS.values())[_one_of(row, "question", list(_CONNECTORS))][_is_chinese(text)]
    options = [option[0].lower() + option[1:] for option in options]
    return Question(text, f"{text.rstrip('.。')} {connector}", options, _one_of(row, "label", ["0", "1"]))


def parse_question(value: Any, style: str) -> Question:
    row = named(value)
    return _cause_or_effect(row) if "premise" in row else _lettered(row, style)


class Choices(Task):
    """Every model gets the same plain text, with no chat template. The loss is that of the right options."""

    can_rule_out = False  # a question reaches training inside a document, or joined to its options

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        read, skipped = read_entry(entry, CHOICE_LAYOUTS, partial(parse_question, style=entry.options.choice_style))
        read = [read[row] for row in entry.subset(len(read))]
        self.hashes = question_hashes([question.text for question in read])[:, None]
        self.questions: list[Question] = []
        self.samples: list[Sample] = []  # one for each option
        for question in read:
            prompt = entry.tokenizer.text_prompt(question.prompt)
            wholes = [np.array(prompt + entry.tokenizer.encode(f" {option}")) for option in question.options]
            if max(map(len, wholes)) - 1 <= entry.max_seq_len:
                self.questions.append(question)
                self.samples += [(tokens, np.arange(len(tokens)) >= len(prompt)) for tokens in wholes]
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
