"""Decode a batch of prompts of any lengths, with the KV cache."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from xihe.errors import UserError
from xihe.inference.sampling import Decoding, Sampler
from xihe.interfaces import Decoder


@dataclass
class Reply:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    finish: Literal["stop", "length"] | None = None


@dataclass(eq=False)
class Row:
    """A reply in the making, with settings of its own."""

    reply: Reply
    sampler: Sampler


@torch.inference_mode()
def add_tokens(model: Decoder, cache: Any, rows: Sequence[Row | None], stop_ids: Collection[int]) -> None:
    """One pass of the model, and one token more for each row. None stands for an idle row of the cache."""
    device = next(model.parameters()).device
    # Each row feeds what the cache lacks: first its prompt, then its newest token.
    unread = [row.reply.tokens[-1:] or row.reply.prompt if row else [] for row in rows]
    lengths = [len(tokens) for tokens in unread]
    input_ids = torch.tensor([token for tokens in unread for token in tokens], device=device)
    last = (torch.tensor(lengths).cumsum(0) - 1)[torch.tensor(lengths) > 0].to(device)
    logits = model(input_ids, lengths, cache=cache, logits_at=last).logits.float().cpu()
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
    model: Decoder, replies: Sequence[Reply], decoding: Decoding, stop_ids: Collection[int]
) -> Iterator[None]:
    """Add one token to each unfinished reply, yield, and go on until all have finished."""
    cache = model.new_cache(len(replies), max(len(reply.prompt) for reply in replies) + decoding.max_new_tokens)
    rows = [Row(reply, Sampler(decoding)) for reply in replies]
    while not all(reply.finish for reply in replies):
        add_tokens(model, cache, [None if row.reply.finish else row for row in rows], stop_ids)
        yield


def generate(
    model: Decoder, prompts: Sequence[list[int]], decoding: Decoding, stop_ids: Collection[int]
) -> list[Reply]:
    replies = [Reply(prompt) for prompt in prompts]
    for _ in decode_steps(model, replies, decoding, stop_ids):
        pass
    return replies
