"""The one decoding engine: a batch of prompts of any lengths, with the KV cache."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from xihe.base.errors import UserError
from xihe.inference.sampling import Decoding, Sampler
from xihe.model import Output


class CausalLM(Protocol):
    """XiheForCausalLM, or xihe/hf/wrapper.py's stand-in for it. The kind of cache is the model's own affair."""

    num_tokens: int  # further logits only pad the vocabulary

    def __call__(self, input_ids: Tensor, lengths: Sequence[int], *, cache: Any, logits_at: Tensor) -> Output: ...
    def hidden_states(self, input_ids: Tensor, lengths: Sequence[int], *, at: Tensor) -> tuple[Tensor, Any]: ...
    def head(self, hidden: Tensor) -> Tensor: ...
    def new_cache(self, rows: int, capacity: int) -> Any: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...


@dataclass
class Reply:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    finish: Literal["stop", "length"] | None = None


@dataclass(eq=False)
class Row:
    """One sequence of a batch, with its own decoding settings."""

    reply: Reply
    sampler: Sampler

    @property
    def max_length(self) -> int:
        return len(self.reply.prompt) + self.sampler.decoding.max_new_tokens


@torch.inference_mode()
def add_tokens(model: CausalLM, cache: Any, rows: Sequence[Row | None], stop_ids: Collection[int]) -> None:
    """One pass of the model, and one token more for each row. None stands for an idle row of the cache."""
    device = next(model.parameters()).device
    # Each row feeds what the cache lacks: first its prompt, then its newest token.
    unread = [row.reply.tokens[-1:] or row.reply.prompt if row else [] for row in rows]
    lengths = [len(tokens) for tokens in unread]
    input_ids = torch.tensor([token for tokens in unread for token in tokens], device=device)
    last = (torch.tensor(lengths).cumsum(0) - 1)[torch.tensor(lengths) > 0].to(device)
    logits = model(input_ids, lengths, cache=cache, logits_at=last).logits[:, : model.num_tokens].float().cpu()
    for row, scores in zip(filter(None, rows), logits, strict=True):
        reply = row.reply
        reply.tokens.append(row.sampler(scores, reply.prompt + reply.tokens))
        if reply.tokens[-1] in stop_ids:
            reply.finish = "stop"
        elif len(reply.tokens) == row.sampler.decoding.max_new_tokens:
            reply.finish = "length"


def within_context(decoding: Decoding, prompt: Sequence[int], context: int) -> Decoding:
    """The same settings, with the answer's limit lowered to the room that the prompt leaves."""
    if len(prompt) >= context:
        raise UserError(
            f"the prompt takes {len(prompt):,} tokens, but the context holds {context:,}. "
            "Shorten it, or go past the trained length with --max_seq_len"
        )
    return replace(decoding, max_new_tokens=min(decoding.max_new_tokens, context - len(prompt)))


def decode_steps(
    model: CausalLM, replies: Sequence[Reply], decoding: Decoding, stop_ids: Collection[int], context: int | None = None
) -> Iterator[None]:
    """Add one token to each unfinished reply, yield, and go on until all have finished or filled the `context`."""
    limits = [within_context(decoding, reply.prompt, context) if context else decoding for reply in replies]
    rows = [Row(reply, Sampler(limit)) for reply, limit in zip(replies, limits, strict=True)]
    cache = model.new_cache(len(rows), max(row.max_length for row in rows))
    while not all(reply.finish for reply in replies):
        add_tokens(model, cache, [None if row.reply.finish else row for row in rows], stop_ids)
        yield


def generate(
    model: CausalLM,
    prompts: Sequence[list[int]],
    decoding: Decoding,
    stop_ids: Collection[int],
    context: int | None = None,
) -> list[Reply]:
    replies = [Reply(prompt) for prompt in prompts]
    for _ in decode_steps(model, replies, decoding, stop_ids, context):
        pass
    return replies


class RunningBatch:
    """Continuous batching: replies join and leave while it is being decoded.

    `rows[i]` lives in row i of the cache. They stay together at its front, so a pass pays for them alone.
    """

    def __init__(self, model: CausalLM, stop_ids: Collection[int]) -> None:
        self.model, self.stop_ids = model, stop_ids
        self.rows: list[Row] = []
        self._cache: Any = None
        self._height = self._capacity = 0

    def join(self, row: Row) -> None:
        """Read its prompt and make its first token. In a shared pass, every row would be padded to that prompt."""
        self.rows.append(row)
        self._advance(len(self.rows) - 1)

    def step(self) -> None:
        """One token more for every row. Finished rows must have left."""
        self._advance(0)

    @torch.inference_mode()
    def leave(self, row: Row) -> None:
        place, last = self.rows.index(row), len(self.rows) - 1
        self.rows[place] = self.rows[last]
        del self.rows[last]
        if not self.rows:
            self._cache, self._height, self._capacity = None, 0, 0
        elif last < self._height:  # a row whose joining failed may have got no place
            self._cache.take_row(place, self._cache, last)  # the last row fills the gap, and its own is free

    @torch.inference_mode()
    def _advance(self, first: int) -> None:
        self._make_room()
        rows = [*[None] * first, *self.rows[first:], *[None] * (self._height - len(self.rows))]
        add_tokens(self.model, self._cache, rows, self.stop_ids)

    def _make_room(self) -> None:
        """Most answers end long before their limit, so the cache starts small and doubles when it is full."""
        longest = max(len(row.reply.prompt) + len(row.reply.tokens) for row in self.rows)
        if len(self.rows) <= self._height and longest <= self._capacity:
            return
        height = 1 << (len(self.rows) - 1).bit_length()
        capacity = min(2 * longest, max(row.max_length for row in self.rows))
        cache = self.model.new_cache(height, capacity)
        for place in range(min(len(self.rows), self._height)):
            cache.take_row(place, self._cache, place)
        self._cache, self._height, self._capacity = cache, height, capacity
