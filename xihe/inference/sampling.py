"""From a batch's logits to each row's next token."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xihe.base.errors import UserError
from xihe.base.flags import Flags, option
from xihe.model import to_device

BLOCK = 256  # tokens of the vocabulary
Context = tuple[Sequence[int], Sequence[int]]  # a prompt, and the answer so far


@dataclass(kw_only=True)
class Decoding(Flags):
    decode_strategy: Literal["sample", "greedy"] = option("sample", "greedy always takes the likeliest token")
    max_new_tokens: int = option(256, "longest answer", at_least=1)
    temperature: float = option(0.7, "higher is more random; 0 is greedy", at_least=0)
    top_k: int = option(0, "sample among the k likeliest tokens; 0 for all", at_least=0)
    top_p: float = option(0.9, "sample among the likeliest tokens that hold this much probability", above=0, at_most=1)
    repetition_penalty: float = option(1.0, "above 1 discourages tokens already in the context", above=0)
    frequency_penalty: float = option(0.0, "lowers a logit for each use in the answer", at_least=-2, at_most=2)
    presence_penalty: float = option(0.0, "lowers a logit once the answer has the token", at_least=-2, at_most=2)
    seed: int | None = option(None, "makes sampling repeatable", at_least=0, below=2**63)


@dataclass(kw_only=True)
class GreedyByDefault(Decoding):
    """For results that should repeat. Any flag that only sampling uses asks for sampling, and so is never ignored."""

    decode_strategy: Literal["sample", "greedy"] = option(None, "(default: greedy, unless a sampling flag is given)")
    temperature: float = option(None, "sample at this temperature; higher is more random", at_least=0)
    top_k: int = option(None, "sample among the k likeliest tokens", at_least=0)
    top_p: float = option(None, "sample among the likeliest tokens that hold this probability", above=0, at_most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        missing = [name for name in ("temperature", "top_k", "top_p") if getattr(self, name) is None]
        self.decode_strategy = self.decode_strategy or ("greedy" if len(missing) == 3 else "sample")
        for name in missing:
            setattr(self, name, getattr(Decoding, name))


def is_greedy(decoding: Decoding) -> bool:
    return decoding.decode_strategy == "greedy" or decoding.temperature == 0


class Constraint(Protocol):
    """What one answer may say next. xihe/inference/grammar.py makes these."""

    def allowed(self) -> Tensor:
        """[vocabulary] of bool, on the CPU, with at least one True."""

    def accept(self, token: int) -> None: ...


@dataclass(eq=False)
class Sampler:
    """One sequence's settings. With random numbers of its own, its reply does not depend on what shares its batch."""

    decoding: Decoding
    index: int = 0  # tells apart several answers under one seed
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    constraint: Constraint | None = None

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.decoding.seed, spawn_key=[self.index]))

    def penalties(self, prompt: Sequence[int], answer: Sequence[int]) -> dict[int, tuple[float, float]]:
        """For the tokens that have any: what shrinks the logit, as in transformers, and what is added, as at OpenAI."""
        decoding, changes = self.decoding, {}
        if decoding.repetition_penalty != 1:
            changes = dict.fromkeys([*prompt, *answer], (decoding.repetition_penalty, 0.0))
        added = defaultdict(float, self.logit_bias)
        if decoding.frequency_penalty or decoding.presence_penalty:
            for token, count in Counter(answer).items():
                added[token] -= count * decoding.frequency_penalty + decoding.presence_penalty
        return changes | {token: (changes.get(token, (1.0,))[0], amount) for token, amount in added.items()}


def choose_tokens(logits: Tensor, samplers: Sequence[Sampler], contexts: Sequence[Context]) -> list[int]:
    """The next token of each row. The work is done where `logits` [B, vocabulary] lie, and overwrites them."""
    _penalize(logits, [sampler.penalties(*context) for sampler, context in zip(samplers, contexts, strict=True)])
    for row, sampler in enumerate(samplers):
        if sampler.constraint is not None:
            logits[row].masked_fill_(to_device(~sampler.constraint.allowed(), logits.device), -math.inf)

    # A CPU finds a maximum many times faster than its place, so look for the place within the best block alone.
    padding = -logits.size(1) % BLOCK
    blocks = (F.pad(logits, (0, padding), value=-math.inf) if padding else logits).unflatten(1, (-1, BLOCK))
    highest, block = blocks.amax(dim=2).max(dim=1)
    tokens = block * BLOCK + _pick(blocks, block).argmax(dim=1)
    chosen: list[int] = torch.where(highest.isfinite(), tokens, -1).tolist()
    if -1 in chosen:
        raise UserError("the model's logits are not finite. Its training diverged, or it needs --dtype float32")

    if rows := [row for row, sampler in enumerate(samplers) if not is_greedy(sampler.decoding)]:
        blocks = _take(blocks.sub_(highest[:, None, None]), rows)  # no overflow, however low the temperature
        for row, token in zip(rows, _sample(blocks, [samplers[row] for row in rows]), strict=True):
            chosen[row] = token
    for sampler, token in zip(samplers, chosen, strict=True):
        if sampler.constraint is not None:
            sampler.constraint.accept(token)
    return chosen


def _penalize(logits: Tensor, penalties: Sequence[Mapping[int, tuple[float, float]]]) -> None:
    if places := [row * logits.size(1) + token for row, changes in enumerate(penalties) for token in changes]:
        at = to_device(torch.from_numpy(np.array(places)), logits.device)
        factor, added = _like(logits, [change for changes in penalties for change in changes.values()]).T
        scores = logits.take(at)
        logits.put_(at, torch.where(scores > 0, scores / factor, scores * factor) + added)


def _sample(blocks: Tensor, samplers: Sequence[Sampler]) -> list[int]:
    """Temperature, top-k and top-p, in transformers' order. `blocks` are logits less their maximum, [B, n, BLOCK].

    Top-p needs no sort. Draw from all tokens. If those that are likelier than the drawn one hold top_p already, it is
    outside the nucleus, and so is all that is no likelier: draw again from the rest. Most rows need one draw.
    """
    settings = [sampler.decoding for sampler in samplers]
    if any(ks := [min(one.top_k, blocks.size(1) * BLOCK) for one in settings]):
        ranked = F.pad(blocks.flatten(1).topk(max(ks)).values, (1, 0), value=-math.inf)  # a k of 0 finds no floor
        floor = _pick(ranked, to_device(torch.tensor(ks), blocks.device))
        blocks.masked_fill_(blocks < floor[:, None, None], -math.inf)
    temperature, top_p = _like(blocks, [(min(max(one.temperature, 1e-30), 1e30), one.top_p) for one in settings]).T
    weights = blocks.div_(temperature[:, None, None]).exp_()  # in proportion to the probabilities

    chosen, rows, sums = [0] * len(samplers), list(range(len(samplers))), weights.sum(dim=2)
    nucleus = (top_p * sums.sum(dim=1)).clamp(min=1e-30)
    while rows:
        tokens, drawn = _draw(weights, sums, [samplers[row] for row in rows])
        weights.mul_((weights - drawn[:, None, None]).sign_().relu_())  # what is left is likelier than the drawn token
        sums = weights.sum(dim=2)
        accepted = torch.where(sums.sum(dim=1) < nucleus, tokens, -1).tolist()
        for row, token in zip(rows, accepted, strict=True):
            chosen[row] = token
        again = [place for place, token in enumerate(accepted) if token < 0]
        rows, weights, sums, nucleus = [rows[at] for at in again], *(_take(x, again) for x in (weights, sums, nucleus))
    return chosen


def _draw(weights: Tensor, sums: Tensor, samplers: Sequence[Sampler]) -> tuple[Tensor, Tensor]:
    """A token for each row, and its weight: first a block is drawn, and then a token in it.

    Weights that are each divided by an exponential number have their maximum at a fair draw. Unlike a search in their
    running sum, this hardly ever changes with the rounding of the logits.
    """
    noise = _like(weights, [sampler.random.standard_exponential(sums.size(1) + BLOCK) for sampler in samplers])
    block = (sums / noise[:, BLOCK:]).argmax(dim=1)
    inside = _pick(weights, block)
    offset = (inside / noise[:, :BLOCK]).argmax(dim=1)
    return block * BLOCK + offset, _pick(inside, offset)


def _pick(x: Tensor, index: Tensor) -> Tensor:
    """x[row, index[row]] of each row."""
    return x[torch.arange(len(x), device=x.device), index]


def _take(x: Tensor, rows: list[int]) -> Tensor:
    return x if len(rows) == len(x) else x.index_select(0, to_device(torch.tensor(rows, dtype=torch.long), x.device))


def _like(x: Tensor, values: Sequence[Any]) -> Tensor:
    return to_device(torch.from_numpy(np.array(values, dtype=np.float32)), x.device)
