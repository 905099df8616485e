"""From logits to the next token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from xihe.base.flags import Flags, option


@dataclass(kw_only=True)
class Decoding(Flags):
    decode_strategy: Literal["sample", "greedy"] = option("sample", "greedy always takes the likeliest token")
    max_new_tokens: int = option(256, "longest answer", at_least=1)
    temperature: float = option(0.7, "higher is more random; 0 is greedy", at_least=0)
    top_k: int = option(0, "sample among the k likeliest tokens; 0 for all", at_least=0)
    top_p: float = option(0.9, "sample among the likeliest tokens that hold this much probability", above=0, at_most=1)
    repetition_penalty: float = option(1.0, "above 1 discourages tokens already in the context", above=0)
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


def process_logits(logits: Tensor, context: Sequence[int], decoding: Decoding) -> Tensor:
    """Apply the penalty, then for sampling the temperature, top-k and top-p, in transformers' order. [vocabulary]"""
    if decoding.repetition_penalty != 1:
        seen, penalty = torch.tensor(context).unique(), decoding.repetition_penalty
        logits = logits.index_put(
            (seen,), torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        )
    if is_greedy(decoding):
        return logits
    logits = (logits - logits.max()).double() / decoding.temperature  # no overflow, however low the temperature
    ranked, order = logits.sort(descending=True)
    if decoding.top_k:
        ranked[decoding.top_k :] = -torch.inf
    probs = ranked.softmax(dim=0)
    ranked[probs.cumsum(dim=0) - probs >= decoding.top_p] = -torch.inf  # the token that crosses top_p stays
    return logits.scatter(0, order, ranked)


def is_greedy(decoding: Decoding) -> bool:
    return decoding.decode_strategy == "greedy" or decoding.temperature == 0


class Sampler:
    """One sequence's. With a generator of its own, its reply does not depend on what shares its batch."""

    def __init__(self, decoding: Decoding) -> None:
        self.decoding = decoding
        self.generator = torch.Generator()
        if decoding.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(decoding.seed)

    def __call__(self, logits: Tensor, context: Sequence[int]) -> int:
        logits = process_logits(logits, context, self.decoding)
        if is_greedy(self.decoding):
            return int(logits.argmax())
        return int(torch.multinomial(logits.softmax(dim=0), 1, generator=self.generator))
