"""Updates that are made of the model's own answers: the source that GRPO and on-policy distillation share."""

import time
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from xihe.base.console import advice, log
from xihe.base.devices import autocast, device_of
from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.data.batch import Batch, Sample
from xihe.data.mixing import mix, weighted_sources
from xihe.data.options import SplitOptions
from xihe.data.questions import Question, read_questions
from xihe.data.split import hold_out
from xihe.data.tokenizer import Tokenizer
from xihe.inference.batch import Reply, Row, RunningBatch
from xihe.inference.fused import for_decoding
from xihe.inference.generate import as_they_finish
from xihe.inference.prefixes import RecentSequences
from xihe.inference.sampling import Decoding, Sampler
from xihe.model import XiheForCausalLM
from xihe.store.artifact import Artifact
from xihe.store.runs import SampleLog
from xihe.store.seen import question_hashes
from xihe.training.objective import Metric, Objective, StepStats, mean_metrics
from xihe.training.options import TrainOptions
from xihe.training.parallel import Ranks
from xihe.training.plan import Plan
from xihe.training.updates import Update, UpdateSource

ANSWERS_AT_ONCE = 64
TOKENS_PER_BATCH = 2048  # in a forward pass. The gradient does not depend on it
FEWEST_TO_HOLD_OUT, HELD_OUT_SHARE, MOST_HELD_OUT = 200, 0.05, 64  # questions, by default


class Prompt(NamedTuple):
    question: Question
    tokens: list[int]


def encode_questions(
    questions: Sequence[Question], tokenizer: Tokenizer, is_chat: bool, room: int
) -> list[Prompt | None]:
    """None for a question of more than `room` tokens. A model that continues text gets the last turn as plain text."""
    chats = [question.chat for question in questions]
    encoded = [
        tokenizer.chat_prompt(chat.turns, chat.tools) if is_chat else tokenizer.text_prompt(chat.turns[-1].content)
        for chat in chats
    ]
    prompts = [Prompt(*pair) if len(pair[1]) <= room else None for pair in zip(questions, encoded, strict=True)]
    mend = advice(". Raise --max_seq_len, or lower --max_new_tokens")
    if not any(prompts):
        raise UserError(f"every question takes more than the {max(room, 0):,} tokens that an answer leaves it{mend}")
    if too_long := prompts.count(None):
        log(f"{too_long:,} of {len(prompts):,} questions take over {room:,} tokens, and are left out{mend}")
    return prompts


def train_and_validation_prompts(
    options: SplitOptions, tokenizer: Tokenizer, is_chat: bool, max_new_tokens: int, keep_columns: bool = False
) -> tuple[list[Prompt], list[Prompt]]:
    def read(paths: Sequence[str]) -> tuple[list[Prompt], np.ndarray]:
        by_file = read_questions(paths, options, keep_columns)
        questions = [question for file in by_file for question in file]
        prompts = encode_questions(questions, tokenizer, is_chat, options.max_seq_len - max_new_tokens)
        file_of = np.repeat(np.arange(len(by_file)), list(map(len, by_file)))
        return list(filter(None, prompts)), file_of[[prompt is not None for prompt in prompts]]

    prompts, file_of = read(options.data_path)
    hashes, ratio = _hashes(prompts), options.val_ratio
    if options.val_path:
        held, validation = np.zeros(len(prompts), bool), read(options.val_path)[0]
        if seen := np.isin(_hashes(validation), hashes).sum():
            log(f"{seen:,} of the validation questions are also training questions, which flatters the validation.")
    else:
        if ratio is None and len(set(hashes)) < FEWEST_TO_HOLD_OUT:
            anyway = advice(" --val_ratio or --val_path asks for it anyway.")
            log(f"No validation: under {FEWEST_TO_HOLD_OUT} distinct questions.{anyway}")
            ratio = 0
        order = np.argsort(hashes, kind="stable")  # as good as shuffled, whatever the file's order
        ratio = min(HELD_OUT_SHARE, MOST_HELD_OUT / len(prompts)) if ratio is None else ratio
        held = hold_out(hashes[order], hashes[order], ratio)[order.argsort()]
        validation = [prompts[at] for at in np.flatnonzero(held)]
    kept = np.flatnonzero(~held)
    if options.data_weights:
        sources = weighted_sources(options.data_path, options.data_weights, options.fields)
        kept = kept[mix(sources, file_of[kept], np.ones(len(kept), int), options.seed)]
    log(f"Data: {len(kept):,} questions, and {len(validation):,} for validation")
    return [prompts[at] for at in kept], validation


def _hashes(prompts: Sequence[Prompt]) -> np.ndarray:
    return question_hashes([prompt.question.chat.origin for prompt in prompts])


def sample_groups(
    batch: RunningBatch, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], decoding: Decoding, size: int
) -> list[list[Reply]]:
    """`size` answers to each prompt. Each has random numbers of its own, which follow from its prompt's `seeds`."""
    groups = [[Reply(prompt.tokens) for _ in range(size)] for prompt in prompts]
    settings = [replace(decoding, seed=int(np.random.default_rng(key).integers(2**63))) for key in seeds]
    rows = (
        Row(reply, Sampler(own, index), top_logprobs=0)
        for group, own in zip(groups, settings, strict=True)
        for index, reply in enumerate(group)
    )
    for _ in as_they_finish(batch, rows, ANSWERS_AT_ONCE):
        pass
    return groups


@dataclass
class Rollout:
    """One answer, and what the stage makes of it."""

    reply: Reply
    reward: float | None = None
    advantage: float = 0.0
    is_trained: bool = True

    @property
    def length(self) -> int:
        return len(self.reply.prompt) + len(self.reply.tokens)

    def sample(self) -> Sample:
        ids = np.array(self.reply.prompt + self.reply.tokens)
        return ids, np.arange(len(ids)) >= len(self.reply.prompt)


@dataclass(frozen=True)
class Policy:
    """The model that answers, and how."""

    model: XiheForCausalLM
    tokenizer: Tokenizer
    is_chat: bool
    dtype: torch.dtype
    max_new_tokens: int
    temperature: float
    group_size: int = 1


class Rollouts(UpdateSource):
    """Each rank answers its share of an update's questions. All then share out the answers, to train on them."""

    forward_share = 2 / 3  # most of the time is generation

    def __init__(
        self, policy: Policy, train: list[Prompt], validation: list[Prompt], options: TrainOptions, target: Artifact
    ) -> None:
        if options.parallel == "fsdp" or options.compile == "on":
            raise UserError("a model that learns from its own answers takes neither --parallel fsdp nor --compile on")
        self.policy, self.train, self.validation = policy, train, validation
        self.plan = Plan(len(train), options, Ranks.from_environment())
        self.summary = {"train": self._summary(train), "validation": self._summary(validation)}
        self._samples = SampleLog(target.run_dir) if self.plan.ranks.rank == 0 else None
        self._decoder: XiheForCausalLM | None = None
        self._base, self._step = object(), 0

    def _summary(self, prompts: list[Prompt]) -> dict[str, Any]:
        """`tokens` and `longest` are the most that there can be."""
        lengths = [len(prompt.tokens) + self.policy.max_new_tokens for prompt in prompts]
        sizes = {"tokens": self.policy.group_size * sum(lengths), "longest": max(lengths, default=0)}
        contents = [(tokens, question.references, question.columns) for question, tokens in prompts]
        kind = "chat" if self.policy.is_chat else "text"
        return {"kind": kind, "samples": len(prompts), **sizes, "fingerprint": fingerprint(contents)}

    def judge(self, prompts: list[Prompt], groups: list[list[Rollout]], step: int) -> dict[str, Metric]:
        """Fill in what the objective needs of each rollout, and return the sums of any metrics."""
        return {}

    def pack(self, rollouts: list[Rollout]) -> Batch:
        return Batch.pack([rollout.sample() for rollout in rollouts])

    def updates(self, first_step: int) -> Iterator[Update]:
        if self._samples:
            self._samples.drop_from(first_step)
        self._step = first_step - 1
        while self._step < self.plan.steps:  # which a stage may lower, to end the run early
            self._step += 1
            yield self.update_of(*self.roll_out("train"))

    def trial_updates(self, with_largest: bool) -> Iterator[Update]:
        trial = copy(self)
        trial.plan, trial.state, trial._samples = copy(self.plan), {}, None
        while True:
            yield from trial.updates(first_step=1)

    def validate(self, model: nn.Module, objective: Objective) -> dict[str, float]:
        rollouts, stats = self.roll_out("validation")
        return stats.means() | mean_metrics(model, objective, *self._batches(rollouts), self.plan.ranks)

    def hashes(self) -> np.ndarray:
        return _hashes(self.train)

    def roll_out(self, split: Literal["train", "validation"]) -> tuple[list[Rollout], StepStats]:
        """The judged answers of all ranks. Each validation has the same random numbers: only the model differs."""
        began, ranks, step, is_train = time.perf_counter(), self.plan.ranks, self._step, split == "train"
        prompts = self.train if is_train else self.validation
        indices = self.plan.samples_of(step) if is_train else range(len(prompts))
        mine = indices[ranks.rank :: ranks.size]
        asked, seeds = [prompts[at] for at in mine], [[self.plan.options.seed, step * is_train, at] for at in mine]
        own = self._answer(asked, seeds)
        shares = ranks.gather((own, self.judge(asked, own, step) if own else {}))
        groups = [shares[at % ranks.size][0][at // ranks.size] for at in range(len(indices))]
        self._show([prompts[at] for at in indices], groups, split)

        rollouts = [rollout for group in groups for rollout in group]
        replies = [rollout.reply for rollout in rollouts]
        num_tokens = sum(len(reply.tokens) for reply in replies)
        of_answers = {
            "cut_off": Metric(sum(reply.finish == "length" for reply in replies), len(replies)),
            "length": Metric(num_tokens, len(replies)),
            "entropy": Metric(-sum(one.value for reply in replies for one in reply.logprobs), num_tokens),
        }
        of_judges = sum((StepStats(metrics) for _, metrics in shares), StepStats())
        return rollouts, of_judges + StepStats(of_answers, seconds=time.perf_counter() - began)

    def update_of(self, rollouts: list[Rollout], stats: StepStats) -> Update:
        """Answers that are not trained on add nothing to the loss, but count in its mean."""
        trained, skipped = ([one for one in rollouts if one.is_trained == wanted] for wanted in (True, False))
        loss = Metric(0.0, sum(len(one.reply.tokens) for one in skipped))
        stats += StepStats({"loss": loss}, tokens=sum(one.length for one in skipped))
        num_targets = sum(len(one.reply.tokens) for one in rollouts)
        return Update(self._step, *self._batches(trained), len(trained), num_targets, stats)

    def _answer(self, prompts: list[Prompt], seeds: list[list[int]]) -> list[list[Rollout]]:
        policy, device = self.policy, device_of(self.policy.model)
        decoding = Decoding(max_new_tokens=policy.max_new_tokens, temperature=policy.temperature, top_p=1)
        with autocast(device, torch.float32):
            is_frozen = not policy.model.head_weight.requires_grad  # under a LoRA, each copy shares the last one's base
            precision: Any = str(policy.dtype).removeprefix("torch.")
            self._decoder = self._decoder if is_frozen else None
            self._decoder = for_decoding(policy.model, device, precision, base=self._base if is_frozen else None)
            self._decoder.lazy_cache = False  # the memory that training has just freed is quicker than fresh pages
            batch = RunningBatch(self._decoder, policy.tokenizer.stop_ids, RecentSequences(0))
            return [
                list(map(Rollout, group)) for group in sample_groups(batch, prompts, seeds, decoding, policy.group_size)
            ]

    def _batches(self, rollouts: list[Rollout]) -> tuple[list[Batch], int]:
        """This rank's, with dummies until it has as many as any rank; and the number of real ones."""
        ranks, parts, size = self.plan.ranks, list[list[Rollout]](), 0
        for rollout in rollouts:  # neighbours stay together, since a CPU computes their prompt once
            if not parts or size + rollout.length > TOKENS_PER_BATCH:
                parts, size = [*parts, []], 0
            parts[-1].append(rollout)
            size += rollout.length
        mine, num_real_batches = ranks.padded_batches(range(len(parts)), 1)
        return [self.pack(parts[index]) for (index,) in mine], num_real_batches

    def _show(self, prompts: list[Prompt], groups: list[list[Rollout]], split: str) -> None:
        """The best and the worst answer to the first questions."""
        if not self._samples:
            return
        for prompt, group in zip(prompts[: 1 if split == "train" else 4], groups, strict=False):
            ranked = sorted(group, key=lambda rollout: -(rollout.reward or 0))
            answers = [
                {
                    "text": self.policy.tokenizer.decode(one.reply.tokens),
                    "reward": one.reward,
                    "cut_off": one.reply.finish == "length",
                }
                for one in [ranked[0], *ranked[1:][-1:]]
            ]
            question = {"question": prompt.question.chat.turns[-1].content, "references": prompt.question.references}
            self._samples.add({"step": self._step, "split": split, **question, "answers": answers})
