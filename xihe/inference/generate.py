"""Decode a batch of prompts of any lengths, with the KV cache."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from xihe.inference.sampling import Decoding, Sampler
from xihe.interfaces import Decoder


@dataclass
class Reply:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    finish: Literal["stop", "length"] | None = None


@torch.inference_mode()
def decode_steps(
    model: Decoder, replies: Sequence[Reply], decoding: Decoding, stop_ids: Collection[int]
) -> Iterator[None]:
    """Add one token to each unfinished reply, yield, and go on until all have finished."""
    device = next(model.parameters()).device
    cache = model.new_cache(len(replies), max(len(reply.prompt) for reply in replies) + decoding.max_new_tokens)
    samplers = [Sampler(decoding) for _ in replies]
    while active := [row for row, reply in enumerate(replies) if not reply.finish]:
        # Each row feeds what the cache lacks: first its prompt, then its newest token, and at last nothing.
        unread = [[] if reply.finish else reply.tokens[-1:] or reply.prompt for reply in replies]
        lengths = [len(tokens) for tokens in unread]
        input_ids = torch.tensor([token for tokens in unread for token in tokens], device=device)
        last = (torch.tensor(lengths).cumsum(0) - 1)[active].to(device)
        logits = model(input_ids, lengths, cache=cache, logits_at=last).logits.float().cpu()
        for row, scores in zip(active, logits, strict=True):
            reply = replies[row]
            reply.tokens.append(samplers[row](scores, reply.prompt + reply.tokens))
            if reply.tokens[-1] in stop_ids:
                reply.finish = "stop"
            elif len(reply.tokens) == decoding.max_new_tokens:
                reply.finish = "length"
        yield


def generate(
    model: Decoder, prompts: Sequence[list[int]], decoding: Decoding, stop_ids: Collection[int]
) -> list[Reply]:
    replies = [Reply(prompt) for prompt in prompts]
    for _ in decode_steps(model, replies, decoding, stop_ids):
        pass
    return replies
