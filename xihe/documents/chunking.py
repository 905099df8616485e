"""Cut a text into chunks that end where sentences do."""

import re
from collections.abc import Iterator

from xihe.data.characters import WIDE

_CLOSERS = "”’」』）》】\"')\\]"
_ABBREVIATIONS = ("[A-Z]", "Mr", "Mrs", "Ms", "Dr", "Prof", "St", "No", "Fig", "vs", "al", r"e\.g", r"i\.e")
_FULL_STOP = "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS) + r"(?<!\s\.)"
_FULL_STOP += "".join(rf"(?<!\n{label}\.)" for label in ("[a-z]", r"\d", r"\d\d", r"\d\.\d"))  # of a list or heading
SENTENCE_END = (
    rf"(?:(?:[。！？]|……|(?<=[{WIDE}])[!?])[{_CLOSERS}]{{0,3}}(?![。！？…!?{_CLOSERS}])"
    rf"|(?:[!?]|\.{_FULL_STOP})[{_CLOSERS}]{{0,3}}(?=\s|$))"
)
# Places to cut, best first, each with the share of a chunk that it must fill to be taken.
_CUTS = [
    (re.compile(SENTENCE_END + r"(?=\n)"), 0.5),  # two versions of a text then get the same chunks
    (re.compile(SENTENCE_END), 0.5),
    (re.compile(SENTENCE_END + r"|(?=\n)"), 0),  # tables, lists and code have lines for sentences
    (re.compile(r"[，；：、]|[,;:](?=\s)"), 0),
    (re.compile(r"(?=\s)"), 0),
]
_GAP = re.compile(r"\s*")


def split_text(text: str, size: int, min_len: int) -> Iterator[str]:
    """Slices of at most `size` characters, between which only white space is lost.

    No cut falls within `min_len` of a chunk's start or the text's end, so a short tail takes a sentence with it.
    """
    text = text.strip()
    start = 0
    while len(text) - start > size:
        cut = _best_cut(text, start, start + max(min_len, 1), min(start + size, len(text) - min_len))
        yield text[start:cut].rstrip()
        start = _GAP.match(text, cut).end()  # type: ignore[union-attr]  # the pattern matches everywhere
    if text:
        yield text[start:]


def _best_cut(text: str, start: int, first: int, last: int) -> int:
    for pattern, share in _CUTS:
        floor = max(first, start + share * (last - start))
        # The search runs a little past `last`, to see whether a full stop there is a decimal point.
        if cuts := [found.end() for found in pattern.finditer(text, start, last + 1) if floor <= found.end() <= last]:
            return cuts[-1]
    return last
