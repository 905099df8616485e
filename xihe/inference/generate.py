"""Answers to prompts that are known in advance: many at a time, or one as a stream."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from xihe.base.errors import UserError
from xihe.inference.batch import CausalLM, Reply, Row, RunningBatch
from xihe.inference.sampling import Decoding, Sampler


def within_context(decoding: Decoding, prompt: Sequence[int], context: int) -> Decoding:
    """The same settings, with the answer's limit lowered to the room that the prompt leaves."""
    if len(prompt) >= context:
        raise UserError(
            f"the prompt takes {len(prompt):,} tokens, but the context holds {context:,}. "
            "Shorten it, or go past the trained length with --max_seq_len"
        )
    return replace(decoding, max_new_tokens=min(decoding.max_new_tokens, context - len(prompt)))


def as_they_finish(batch: RunningBatch, rows: Iterable[Row], batch_size: int) -> Iterator[Row]:
    """Decode up to `batch_size` rows at a time. Each that finishes makes room for the next."""
    waiting = iter(rows)
    while True:
        if new := list(islice(waiting, batch.room(batch_size))):
            batch.join(*new)
        if not batch.rows:
            return
        for row in batch.step():
            if row.reply.finish:
                batch.leave(row)
                yield row


def stream_tokens(batch: RunningBatch, row: Row) -> Iterator[int]:
    """For a row that has the batch to itself."""
    batch.join(row)
    try:
        while not row.reply.finish:
            if batch.step():
                yield row.reply.tokens[-1]
    finally:
        batch.leave(row)


def generate(
    model: CausalLM, prompts: Sequence[list[int]], decoding: Decoding, stop_ids: Collection[int]
) -> list[Reply]:
    """All in one batch, with the same settings."""
    rows = [Row(Reply(prompt), Sampler(decoding)) for prompt in prompts]
    for _ in as_they_finish(RunningBatch(model, stop_ids), rows, len(rows)):
        pass
    return [row.reply for row in rows]
