"""Arithmetic as chats, with a tenth of it held back from every command that writes training data."""

from collections.abc import Iterator
from typing import NamedTuple

from gpt_from_scratch.chats import single_turn_chat
from xihe.base.files import fingerprint
from xihe.data.records import Chat


class Problem(NamedTuple):
    left: int
    sign: str
    right: int
    result: int

    @property
    def held_back(self) -> bool:
        """Depends on no flag or seed, and is the same for 23 + 19 and 19 + 23, so no training file leaks the answer."""
        return int(fingerprint(self.sign, sorted([self.left, self.right])), 16) % 10 == 0

    @property
    def chat(self) -> Chat:
        expression = f"{self.left}{self.sign}{self.right}等于"
        return single_turn_chat(f"{expression}多少？", f"{expression}{self.result}。")


def sums(largest: int) -> list[Problem]:
    return [Problem(a, "加", b, a + b) for a in range(largest + 1) for b in range(largest + 1)]


def simple_problems() -> Iterator[Problem]:
    """Sums and differences of numbers up to 20, and the times table."""
    yield from sums(20)
    yield from (Problem(a, "减", b, a - b) for a in range(21) for b in range(a + 1))
    yield from (Problem(a, "乘", b, a * b) for a in range(1, 10) for b in range(1, 10))
