"""Updates that are made of the model's own answers: the source that GRPO and on-policy distillation share."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from xihe.training.objective import Metric, Objective, StepStats
from xihe.training.options import TrainOptions
from xihe.training.parallel import Ranks
from xihe.training.updates import Plan, Update, UpdateSource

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

    def __init__(
        self, policy: Policy, train: list[Prompt], validation: list[Prompt], options: TrainOptions, target: Artifact
    ) -> None:
        if options.parallel == "fsdp" or options.compile == "on":
            raise UserError("a model that learns from its own answers takes neither --parallel fsdp nor --compile on")
        self.policy, self.train, self.validation = policy, train, validation
        self.plan = Plan(len(train), options, Ranks.from_environment())
        self.summary = {"train": self._summary(train), "validation": self._summary(validation)}
        self._samples = SampleLog(target.run_dir) if self.plan.ranks.rank == 0 and not options.dry_run else None
        self._decoder: XiheForCausalLM | None = None
        self._base, self._step = object(), 0

    def _summary(self, prompts: list[Prompt]) -> dict[str, Any]:
        """`tokens` is the most that there can be."""
        tokens = self.policy.group_size * sum(len(prompt.tokens) + self.policy.max_new_tokens for prompt in prompts)
        contents = [(tokens, question.references, question.columns) for question, tokens in prompts]
        kind = "chat" if self.policy.is_chat else "text"
        return {"kind": kind, "samples": len(prompts), "tokens": tokens, "fingerprint": fingerprint(contents)}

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
            yield self._update(self.train, self.plan.samples_of(self._step), "train")

    def validate(self, model: nn.Module, objective: Objective) -> dict[str, float]:
        """With the same random numbers each time, so that the model alone makes the difference."""
        update = self._update(self.validation, list(range(len(self.validation))), "validation")
        if "reward" in update.stats.metrics:  # which says more than the loss would
            return update.stats.means()
        device = device_of(model)
        with torch.no_grad():
            losses = [objective(model, batch.to(device))._replace(balance=None) for batch in update.batches]
        real = [at < update.num_real_batches for at in range(len(losses))]
        stats = sum(map(StepStats.of_batch, update.batches, losses, real), StepStats())
        return (stats.fetch(self.plan.ranks, device)[0] + update.stats).means()

    def hashes(self) -> np.ndarray:
        return _hashes(self.train)

    def _update(self, prompts: list[Prompt], indices: list[int], split: str) -> Update:
        began, ranks, step = time.perf_counter(), self.plan.ranks, self._step
        mine = indices[ranks.rank :: ranks.size]
        seeds = [[self.plan.options.seed, step * (split == "train"), index] for index in mine]
        own = self._answer([prompts[index] for index in mine], seeds)
        shares = ranks.gather((own, self.judge([prompts[index] for index in mine], own, step) if own else {}))
        groups = [shares[at % ranks.size][0][at // ranks.size] for at in range(len(indices))]
        self._show([prompts[index] for index in indices], groups, split)

        replies = [rollout.reply for group in groups for rollout in group]
        num_tokens = sum(len(reply.tokens) for reply in replies)
        stats = sum((StepStats(metrics) for _, metrics in shares), StepStats()) + StepStats(
            {
                "cut_off": Metric(sum(reply.finish == "length" for reply in replies), len(replies)),
                "length": Metric(num_tokens, len(replies)),
                "entropy": Metric(-sum(one.value for reply in replies for one in reply.logprobs), num_tokens),
            }
        )
        trained = [rollout for group in groups for rollout in group if rollout.is_trained]
        batches, num_real_batches = self._batches(trained)
        skipped = [
            len(one.reply.prompt) + len(one.reply.tokens) for group in groups for one in group if not one.is_trained
        ]
        stats += StepStats(tokens=sum(skipped), seconds=time.perf_counter() - began)
        if split == "train":  # the answers that are not trained on add nothing to the loss, but count in its mean
            stats += StepStats({"loss": Metric(0.0, num_tokens - sum(len(one.reply.tokens) for one in trained))})
        return Update(step, batches, num_real_batches, len(trained), num_tokens, stats)

    def _answer(self, prompts: list[Prompt], seeds: list[list[int]]) -> list[list[Rollout]]:
        policy, device = self.policy, device_of(self.policy.model)
        decoding = Decoding(max_new_tokens=policy.max_new_tokens, temperature=policy.temperature, top_p=1)
        with autocast(device, torch.float32):
            is_frozen = not policy.model.head_weight.requires_grad  # under a LoRA, each copy shares the last one's base
            precision: Any = str(policy.dtype).removeprefix("torch.")
            self._decoder = self._decoder if is_frozen else None
            self._decoder = for_decoding(policy.model, device, precision, base=self._base if is_frozen else None)
            batch = RunningBatch(self._decoder, policy.tokenizer.stop_ids, RecentSequences(0))
            return [
                list(map(Rollout, group)) for group in sample_groups(batch, prompts, seeds, decoding, policy.group_size)
            ]

    def _batches(self, rollouts: list[Rollout]) -> tuple[list[Batch], int]:
        """This rank's, with dummies until it has as many as any rank; and the number of real ones."""
        ranks, parts, size = self.plan.ranks, list[list[Rollout]](), 0
        for rollout in rollouts:  # neighbours stay together, since a CPU computes their prompt once
            length = len(rollout.reply.prompt) + len(rollout.reply.tokens)
            if not parts or size + length > TOKENS_PER_BATCH:
                parts, size = [*parts, []], 0
            parts[-1].append(rollout)
            size += length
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
