"""Lay text out in lines: rejoin those that a page's width broke, keep the writer's own, and write a table's rows."""

import re
from collections.abc import Iterable

from xihe.data.characters import WIDE, width
from xihe.documents.chunking import SENTENCE_END

_COLUMN_WIDTHS = range(28, 181)  # narrower is verse or a list; wider was never wrapped
_FULL = 0.75  # of the widest line nearby. Letters differ in width, so full lines differ in length.
_FULL_AFTER_BRACKET = 0.95  # list items often end in one, with no full stop

_SENTENCE = re.compile(SENTENCE_END)
FINISHED = re.compile(rf"(?:{SENTENCE_END}|[:：{{}}\\])$")
ITEM = re.compile(
    r"\s|[•●○■◆▪·※①-⑳⁰¹²³⁴-⁹]|[-*+–$>] |#|\d+(?:\.\d+)*[.)] "
    r"|\d+(?:\.\d+)+ (?:[A-Z]|[^\x00-\x7f][^，。]*$)|\d+[、）]|\d+\.[^\x00-\x7f]"
    r"|[(（](?:\d{1,2}|[a-z一二三四五六七八九十])[)）]"
    r"|[一二三四五六七八九十]+、|第.{1,5}[章节条]\s|[问答QA][:：]|\[\d+\] "
)
DOT_LEADER = re.compile(r" ?(?:\. ?){7,}(?:\| )?| ?[…·]{4,} ?(?=\d+$)")  # in a table of contents
SOFT_HYPHEN = "\xad"  # marks a hyphen at the end of a cell's line, until the whole text can tell whose it is
_BROKEN_WORD = re.compile(f"(?<![A-Za-z])([A-Za-z]+){SOFT_HYPHEN}([a-z]*)")
_NOT_PROSE = re.compile(r"^(?:#|\$[ $]|:\w+:|    |```|~~~)|\t| \| |^\||\S {3,}\S|(?:\. ?){5}|[-=_*]{4}")
_NUMBER_CELL = re.compile(r"(?<!\S)[-+$¥]?\d[\d.,]*(?<![.,])%?(?!\S)")
_TOUCHES_CHINESE = re.compile(f"[{WIDE}]")


def join_lines(text: str) -> str:
    lines = text.split("\n")
    widths = [width(line) for line in lines]
    words = vocabulary(text)
    pieces, in_code = [], False
    for at, line in enumerate(lines[:-1]):
        in_code ^= line.lstrip().startswith(("```", "~~~"))
        joined = not in_code and _is_wrapped(lines, widths, at)
        pieces.append(up_to_next(line, lines[at + 1], words) if joined else line + "\n")
    return "".join(pieces) + lines[-1]


def _is_wrapped(lines: list[str], widths: list[int], at: int) -> bool:
    line, following = lines[at : at + 2]
    if not following or widths[at] not in _COLUMN_WIDTHS:
        return False
    if FINISHED.search(line) or ITEM.match(following) or _NOT_PROSE.search(line) or _NOT_PROSE.search(following):
        return False
    if _is_row(following) and any(map(_is_row, [line, *lines[at + 2 : at + 3]])):  # a table, or its header
        return False
    if re.match(r"\d+ ", line) and re.match(r"\d+\b", following):  # a listing with numbered lines
        return False
    # A long word or address that did not fit leaves the line before it short.
    next_word = re.match(r"[!-~]{0,30}", following)[0]  # type: ignore[index]  # the pattern matches everywhere
    share = _FULL_AFTER_BRACKET if line.endswith((")", "）")) else _FULL
    is_full = widths[at] + len(next_word) >= share * max(widths[max(at - 2, 0) : at + 3])
    return is_full and any(_SENTENCE.search(near) for near in lines[max(at - 4, 0) : at + 5])


def _is_row(line: str) -> bool:
    """A PDF's table has nothing but spaces between its cells; numbers give it away."""
    return 5 * len(_NUMBER_CELL.findall(line)) >= len(line.split()) and not re.search("[，。]", line)


def vocabulary(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+(?:-[a-z]+)*", re.sub(r"-\n", "", _BROKEN_WORD.sub("", text).lower())))


def mend_words(text: str, words: set[str]) -> str:
    """Cells are full of names such as apt-get, so a hyphen goes only if the text has the word without it."""
    text = _BROKEN_WORD.sub(lambda found: word if (word := found[1] + found[2]).lower() in words else found[0], text)
    return text.replace(SOFT_HYPHEN, "-")


def up_to_next(line: str, following: str, words: set[str]) -> str:
    """`line`, ending as it must for `following` to come straight after it."""
    head, tail = re.search(r"(?:^|\s)[(“\"]?([A-Za-z]+)-$", line), re.match("[a-z]+", following)
    if head and tail:  # "well-known" keeps its hyphen and "adip-iscing" does not: the rest of the text tells which
        first, second = head[1].lower(), tail[0]
        return line if f"{first}-{second}" in words or (len(first) > 3 and {first, second} <= words) else line[:-1]
    if re.search(r"://\S*/-$", line):  # an address that was hyphenated
        return line[:-1]
    return (
        line if re.search(r"\S[-/—]$|/www\.$", line) or following[0] == "—" else line + space_between(line, following)
    )


def space_between(before: str, after: str) -> str:
    """What a line break in running text stands for: a space, but nothing beside Chinese."""
    return "" if _TOUCHES_CHINESE.search(before[-2:].rstrip("”’")[-1:] + after[:2].lstrip("“‘")[:1]) else " "


def close_gaps(text: str) -> str:
    """Remove the spaces that justification or a change of font put inside Chinese. Table rows keep theirs."""
    gap, spaced_out = f"(?<=[{WIDE}]) +(?=[{WIDE}])", f"(?:[{WIDE}] ){{5}}"
    return "\n".join(
        re.sub(gap, "", line) if re.search(f"[，。；！？]|：$|{spaced_out}", line) else line
        for line in text.split("\n")
    )


_LONGEST_CELL = 300  # a longer one is a page laid out with a table, and keeps its paragraphs


def table_row(cells: Iterable[str]) -> str:
    """Empty cells keep their place, so that values stay under their headings. A nested table keeps its rows."""
    texts = [cell.strip() if len(cell) > _LONGEST_CELL or " | " in cell else " ".join(cell.split()) for cell in cells]
    return " | ".join(texts).strip() if any(texts) else ""
