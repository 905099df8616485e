"""Cut a text into chunks that end where sentences do, and leave lines of code and table rows whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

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
_GAP = re.compile(r"(\s*\n)?\s*")
_ROW = re.compile(r"^\||.* \| ")
_CODE = re.compile(r"^(?:\s\s|\t|[#$]|//)|[=_{}]|\w\(|;$")
_LONGEST_CODE_LINE = 160  # a longer line with such signs is a paragraph
_LOOK_BEHIND = 16  # characters that the patterns read before a chunk's start


def split_text(pieces: Iterable[str], size: int, min_len: int) -> Iterator[str]:
    """Slices of at most `size` characters, between which only white space is lost. The text may come in any pieces.

    No cut falls within `min_len` of a chunk's start or the text's end, so a short tail takes a sentence with it.
    """
    text, cut = "\n", 0
    for piece in chain(pieces, [None]):
        done = max(cut - _LOOK_BEHIND, 0)
        text, cut = text[done:] + (piece or ""), cut - done
        end = len(text.rstrip())
        # While more text may come, stay far enough from the end that it cannot change a cut.
        while end - (start := _chunk_start(text, cut, size)) > (size if piece is None else 3 * size):
            last = min(start + size, end - min_len)
            indent = size - len(text[start : start + size].lstrip())
            cut = _best_cut(text, start, start + max(min_len, indent + 1), last, size)
            yield text[start:cut].rstrip()
    if start < end:
        yield text[start:end]


def _chunk_start(text: str, cut: int, size: int) -> int:
    """Past the white space at `cut`, but before a new line's indentation, unless that would fill half the chunk."""
    gap = _GAP.match(text, cut)
    assert gap  # the pattern matches everywhere
    return gap.end(1) if gap[1] and gap.end() - gap.end(1) < size // 2 else gap.end()


def _best_cut(text: str, start: int, first: int, last: int, size: int) -> int:
    for may_split_code in (False, True):
        for pattern, share in _CUTS:
            floor = max(first, start + share * (last - start))
            # The search runs a little past `last`, to see whether a full stop there is a decimal point.
            for cut in reversed([found.end() for found in pattern.finditer(text, start, last + 1)]):
                if floor <= cut <= last and (may_split_code or not _splits_code_or_row(text, start, cut, size)):
                    return cut
    return last


def _splits_code_or_row(text: str, start: int, cut: int, size: int) -> bool:
    before, after = text[start:cut].rpartition("\n")[2], text[cut : cut + size].partition("\n")[0]
    if not after.strip() or len(line := before + after) > size:
        return False
    return bool(_ROW.match(line) or (len(line) <= _LONGEST_CODE_LINE and _CODE.search(line)))
