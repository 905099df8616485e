"""The one decoding engine: a batch that sequences join and leave while it is being decoded."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from xihe.base.contention import Contention
from xihe.inference.graphs import StepGraphs
from xihe.inference.prefixes import MAX_BYTES, Cached, RecentSequences, longest_match
from xihe.inference.sampling import Sampler, choose_tokens
from xihe.model import Output, to_device

WORTH_WAITING = 8  # tokens. A prompt that shares so many with one that is being read waits, and then copies them
_contention = Contention()  # one for the process, so that each answer need not find out again


class CausalLM(Protocol):
    """XiheForCausalLM, or xihe/hf/wrapper.py's stand-in for it. The kind of cache is the model's own affair."""

    num_tokens: int  # further logits only pad the vocabulary

    def __call__(self, input_ids: Tensor, lengths: Sequence[int], *, cache: Any, logits_at: Tensor) -> Output: ...
    def hidden_states(self, input_ids: Tensor, lengths: Sequence[int], *, at: Tensor) -> tuple[Tensor, Any]: ...
    def head(self, hidden: Tensor) -> Tensor: ...
    def new_cache(self, rows: int, capacity: int) -> Any: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...


class Logprobs(NamedTuple):
    """The model's own at one position, before any penalty, constraint or temperature."""

    value: float  # of the token that stands there
    top: list[tuple[int, float]]  # the likeliest tokens with theirs, in order


@dataclass
class Reply:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    finish: Literal["stop", "length"] | None = None
    logprobs: list[Logprobs] = field(default_factory=list)  # of `tokens`, if its row asks for them
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # likewise, of the prompt from its second token on


@dataclass(eq=False)
class Row:
    """One sequence of a batch, with its own decoding settings."""

    reply: Reply
    sampler: Sampler
    top_logprobs: int | None = None  # any number, even 0, asks for log-probabilities
    scores_prompt: bool = False  # asks for the prompt's too
    read: int = field(default=0, init=False)  # how many of its tokens the cache holds

    @property
    def length(self) -> int:
        return len(self.reply.prompt) + len(self.reply.tokens)

    @property
    def max_length(self) -> int:
        return len(self.reply.prompt) + self.sampler.decoding.max_new_tokens

    @property
    def sequence(self) -> list[int]:
        return self.reply.prompt + self.reply.tokens


class RunningBatch:
    """Continuous batching. `rows[i]` lives in row i of the cache, and a pass pays for these rows alone.

    A prompt is read up to its last token, which then takes the same step as the answer's tokens do. So a prompt that
    comes again, and is copied instead of read, gets the same answer down to the rounding.
    """

    def __init__(self, model: CausalLM, stop_ids: Collection[int], recent: RecentSequences | None = None) -> None:
        self.model, self.stop_ids = model, stop_ids
        self.recent = recent or RecentSequences(4)  # enough for a system turn. Chats that come back need more
        self.rows: list[Row] = []
        self._unread: list[Row] = []  # those whose prompts are not yet read, in the order that they came
        self._device = next(model.parameters()).device
        self._prompt_budget = 512 if self._device.type == "cpu" else 2048  # tokens a pass, so that answers go on
        # transformers' cache must get all its prompts whole and at once, and has no part that could be copied.
        self._is_fixed: bool = getattr(model, "needs_fixed_batches", False)
        self._cache: Any = None
        self._graphs: StepGraphs | None = None
        self._height = self._capacity = 0

    def room(self, batch_size: int) -> int:
        """How many rows may join now."""
        if self._is_fixed and self.rows and self.rows[0].read:
            return 0
        return min(batch_size, getattr(self.model, "max_rows", None) or batch_size) - len(self.rows)

    def join(self, *rows: Row) -> None:
        """If there is no memory for them, the batch stays as it was."""
        self._make_room([*self.rows, *rows])
        self.rows += rows
        self._unread += [] if self._is_fixed else rows

    @torch.inference_mode()
    def leave(self, row: Row) -> None:
        place, last = self.rows.index(row), self.rows.pop()
        self._unread = [other for other in self._unread if other is not row]
        if last is not row:  # it fills the gap
            self.rows[place] = last
        if self._cache and row.read and self.recent.limit and not self._is_fixed:
            kept = self.model.new_cache(1, row.read)
            kept.copy_row(0, self._cache, place)
            self.recent.add(Cached(row.sequence[: row.read], kept, 0))
        # A small cache stays for the next rows, with its graphs and with pages that need not be faulted in again.
        if not self._cache or (not self.rows and (self._is_fixed or self._cache.both.nbytes > MAX_BYTES)):
            return self._drop_cache()
        if last is not row:
            self._cache.copy_row(place, self._cache, len(self.rows))
        self._cache.clear_row(len(self.rows))

    @torch.inference_mode()
    def step(self) -> list[Row]:
        """One pass of the model. Returns the rows that got a token. Finished rows must have left.

        After an error, all rows must leave.
        """
        if self._device.type == "cpu":
            _contention.adapt()
        try:
            self._make_room(self.rows)
            return self._run(self._next_pieces())
        except BaseException:  # the cache is half written
            self._drop_cache()
            raise

    def _next_pieces(self) -> list[list[int]]:
        """The tokens that each row feeds: its newest one, or a piece of its prompt, or none while it waits."""
        pieces, budget = {}, self._prompt_budget
        for row in list(self._unread):
            opening = row.reply.prompt[:-1]
            is_its_turn = row.read or row.scores_prompt or (budget and self._copy_prefix(row, opening))
            if row.read == len(opening):
                self._unread.remove(row)
            else:
                pieces[row] = opening[row.read : row.read + budget] if is_its_turn else []
                budget -= len(pieces[row])
        return [pieces.get(row, row.reply.tokens[-1:] or row.reply.prompt[row.read :]) for row in self.rows]

    def _copy_prefix(self, row: Row, opening: list[int]) -> bool:
        """Start from as much of the opening as any cache holds. False if it is better to wait for more."""
        running = (Cached(one.sequence[: one.read], self._cache, at) for at, one in enumerate(self.rows) if one.read)
        source, shared = longest_match(opening, [*self.recent.sequences, *running])
        wanted = opening[: shared + WORTH_WAITING]
        ahead = (other.reply.prompt[:-1] for other in self._unread[: self._unread.index(row)])
        if shared + WORTH_WAITING <= len(opening) and any(tokens[: len(wanted)] == wanted for tokens in ahead):
            return False
        if source:
            self._cache.copy_row(self.rows.index(row), source.cache, source.row, len(source.tokens) - shared)
            row.read = shared
        return True

    def _run(self, pieces: list[list[int]]) -> list[Row]:
        answering: list[Row] = []
        last, scored, end = [], {}, 0  # which of the pass's tokens need logits
        for row, piece in zip(self.rows, pieces, strict=True):
            row.read, end = row.read + len(piece), end + len(piece)
            if piece and row.read == row.length:
                answering.append(row)
                last.append(end - 1)
            elif piece and row.scores_prompt:
                scored[row] = range(end - len(piece), end)
        logits = self._forward(pieces, [*last, *(at for places in scored.values() for at in places)])
        logits, *of_prompts = logits[:, : self.model.num_tokens].float().split([len(last), *map(len, scored.values())])
        for row, scores in zip(scored, of_prompts, strict=True):
            targets = row.reply.prompt[row.read - len(scores) + 1 : row.read + 1]
            row.reply.prompt_logprobs += _logprobs(scores.log_softmax(dim=1), targets, row.top_logprobs or 0)
        if answering:
            self._add_tokens(answering, logits)
        return answering

    def _forward(self, pieces: list[list[int]], logits_at: list[int]) -> Tensor:
        tokens, lengths = [token for piece in pieces for token in piece], list(map(len, pieces))
        if self._graphs and not self._unread and (logits := self._graphs.replay(tokens)) is not None:
            return logits
        input_ids, at = to_device(torch.tensor(tokens + logits_at), self._device).split([len(tokens), len(logits_at)])
        lengths += [0] * (self._height - len(lengths))
        return self.model(input_ids, lengths, cache=self._cache, logits_at=at).logits

    def _add_tokens(self, rows: list[Row], logits: Tensor) -> None:
        tops = [row.top_logprobs for row in rows if row.top_logprobs is not None]
        log_probs = logits.log_softmax(dim=1) if tops else None  # now, since choosing overwrites the logits
        contexts = [(row.reply.prompt, row.reply.tokens) for row in rows]
        tokens = choose_tokens(logits, [row.sampler for row in rows], contexts)
        if log_probs is not None:
            for row, found in zip(rows, _logprobs(log_probs, tokens, max(tops)), strict=True):
                if row.top_logprobs is not None:
                    row.reply.logprobs.append(Logprobs(found.value, found.top[: row.top_logprobs]))
        for row, token in zip(rows, tokens, strict=True):
            row.reply.tokens.append(token)
            row.reply.finish = "stop" if token in self.stop_ids else "length" if row.length == row.max_length else None

    @torch.inference_mode()
    def _make_room(self, rows: list[Row]) -> None:
        """Most answers end long before their limit, so the cache starts small and doubles when it is full."""
        longest = max(row.length for row in rows)
        if len(rows) <= self._height and (longest <= self._capacity or self._is_fixed):
            return
        height = 1 << (len(rows) - 1).bit_length()
        limit = max(row.max_length for row in rows)
        capacity = limit if limit <= max(4 * longest, 64) else max(2 * longest, 64)  # a near limit saves a copy
        cache = self.model.new_cache(height, capacity)
        for place, row in enumerate(self.rows):
            if row.read:
                cache.copy_row(place, self._cache, place)
        self._cache, self._height, self._capacity = cache, height, capacity
        self._graphs = StepGraphs.if_possible(self.model, cache)

    def _drop_cache(self) -> None:
        self._cache, self._graphs, self._height, self._capacity = None, None, 0, 0


def _logprobs(log_probs: Tensor, tokens: list[int], top: int) -> list[Logprobs]:
    values = log_probs.gather(1, to_device(torch.tensor(tokens), log_probs.device)[:, None])[:, 0]
    best, ids = log_probs.topk(min(top, log_probs.size(1)))
    rows = zip(values.tolist(), ids.tolist(), best.tolist(), strict=True)
    return [Logprobs(value, list(zip(ids, best, strict=True))) for value, ids, best in rows]
