"""One of a response's choices, read off its row as the engine fills it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from xihe.data.tokenizer import Tokenizer
from xihe.inference.batch import Logprobs, Row
from xihe.inference.grammar import grammar_error
from xihe.serving.answers import Answer, Reading
from xihe.serving.engine import Progress
from xihe.serving.errors import ApiError
from xihe.serving.logprobs import Scored


class Prompt(NamedTuple):
    tokens: list[int]
    text: str = ""  # as `echo` gives it back
    opening: int = 0  # how many of the first tokens were not the client's


class Piece(NamedTuple):
    """What a token, or the prompt's echo, adds to a choice."""

    choice: int
    content: str = ""
    reasoning: str = ""
    scored: Sequence[Scored] = ()
    calls: Sequence[dict[str, Any]] = ()
    finish: str | None = None
    is_first: bool = False


@dataclass(eq=False)
class Choice:
    index: int
    prompt: Prompt
    row: Row
    tokenizer: Tokenizer
    reading: Reading
    echo: bool
    is_prompt_only: bool  # max_tokens is 0. The engine makes one token all the same, and it is dropped
    finish: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.answer = Answer(self.tokenizer, self.reading)

    def read(self, progress: Progress) -> Iterator[Piece]:
        reply, answer = self.row.reply, self.answer
        if error := grammar_error(self.row):
            raise ApiError(500, f"the answer could not be held to its schema: {error}", code="grammar_failed")
        if not answer.tokens:
            yield Piece(self.index, self.prompt.text * self.echo, scored=self._scored_prompt(), is_first=True)
        self.finish = "length" if self.is_prompt_only else None
        while not self.finish and (at := answer.tokens) < progress.tokens:
            token, offset = reply.tokens[at], len(self.prompt.text) + answer.characters
            reasoning, content = answer.add(token, progress.finish if at + 1 == progress.tokens else None)
            scored = [Scored(token, offset, logprobs) for logprobs in reply.logprobs[at : at + 1]]
            self.finish = answer.finish
            if content or reasoning or scored:
                yield Piece(self.index, content, reasoning, scored)
        if answer.calls:
            yield Piece(self.index, calls=answer.calls)
        if self.finish:
            yield Piece(self.index, finish=self.finish)

    def _scored_prompt(self) -> list[Scored]:
        if not self.row.scores_prompt:
            return []
        tokens, text, opening = self.prompt
        logprobs: list[Logprobs | None] = [None, *self.row.reply.prompt_logprobs]  # nothing predicts the first token
        lengths = map(len, self.tokenizer.stream(tokens[opening:], show_control=True))
        offsets = list(accumulate(lengths, initial=0))
        added = offsets.pop() - len(text)  # SentencePiece puts a space before the text
        found = zip(tokens[opening:], offsets, logprobs[opening:], strict=True)
        return [Scored(token, max(offset - added, 0), logprob) for token, offset, logprob in found]
