"""Give lines of code their indentation, and find by its syntax the code that has no fixed-width font to tell by."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from xihe.documents.boxes import Box

_GOES_ON = re.compile(r" ?(?:←[-↩]|[↩↵⤦])$")  # a typesetter's mark on a line of code that did not fit
_STATEMENT = re.compile(
    r"(?:def|class|if|elif|else|for|while|try|except|finally|with|async|match|case)\b(?:[^.]|\.\S)*[:：](?: +#.*)?"
    r"|(?:return|import|from \S+ import|raise|yield|assert|print|echo|let|const|var|local)\b(?:[^.]|\.\S)*"
    r"|pass|break|continue|else|end|fi|done|(?:if|else|for|while|until)\b.* (?:do|then)|.{1,30}←.*"
    r"|[\w.,\[\] *]{1,30} ?[-+*/:]?= ?(?:[^.。，]|\.\S)+|[\w.]+ ?\(.*[(),]|.*[{}\[]|[\])}]+[,;]?|.*[(=+].*;"
    r"|(?:#|//|@|/\*).*|<[\w/].*>|(?:- )?[a-z_][\w.-]*:(?: \S+)?|\"[^\"]+\": .*"
)
_SENTENCE = re.compile(r"""[^#"'/]*?(?: [a-z]{2,},?){5}|.*[a-z]\.$|[^#"'/]*[，。]""")
_OPENS_BLOCK = re.compile(r"(?:[:：{(\[>)]|\b(?:do|then|else))(?: +(?:#|//).*)?$")


def with_code_indented(lines: list[Box]) -> Iterator[Box]:
    for kind, group in groupby(_with_code_found(lines), key=lambda line: line.kind):
        if kind != "code":
            yield from group
            continue
        block, text = list(group), ""
        for line, after, indent in zip(block, [*block[1:], None], _indents(block), strict=True):
            text += line.text if text else " " * round(indent / line.column_width) + line.text
            if after and _GOES_ON.search(text):
                text = _GOES_ON.sub(" " if re.search(r"\w ←", text) else "", text)
                continue
            yield line._replace(text=text + "\n" * bool(after and after.top - line.bottom > line.size))
            text = ""


def with_steps_kept(paragraphs: Iterable[tuple[Box, bool]]) -> Iterator[Box]:
    """Lines of their own at three or more even indents are an outline, or code of a syntax that is not known here."""
    block: list[Box] = []
    for line, is_one_line in paragraphs:
        fits = is_one_line and line.kind == "prose" and " | " not in line.text
        is_next = block and 0 < line.top - block[-1].top < 2 * line.size and abs(line.size / block[0].size - 1) < 0.05
        if not (fits and is_next and line.left > block[0].left - line.size / 3):
            yield from _in_levels(block) if _is_stepped(block) else block
            block = []
        if fits:
            block.append(line)
        else:
            yield line
    yield from _in_levels(block) if _is_stepped(block) else block


def _is_stepped(block: list[Box]) -> bool:
    steps = [b - a for a, b in pairwise(sorted(line.left for line in block)) if b - a > block[0].size / 3]
    if len(steps) < 2 or max(steps) > min(1.3 * min(steps), 5 * block[0].size):
        return False
    # Centred lines, and those that are flush right, start at many places too.
    indented = [(a, b) for a, b in pairwise(block) if b.left - a.left > a.size / 3]
    return not all(
        min(abs(a.right - b.right), abs(a.left + a.right - b.left - b.right)) < a.size / 4 for a, b in indented
    )


def _indents(block: list[Box]) -> list[float]:
    """Code may go on in the next column, or on a facing page whose margins are swapped."""
    lefts, shift = [block[0].left], 0.0
    for line, after in pairwise(block):
        moved = after.margin - line.margin
        is_beside = after.margin > line.edge or line.margin > after.edge
        if after.top < line.top and (is_beside or abs(after.edge - line.edge - moved) < line.size / 2):
            shift += moved
        lefts.append(after.left - shift)
    margin = min(lefts)
    return [left - margin for left in lefts]


def _with_code_found(lines: list[Box]) -> Iterator[Box]:
    """Statements in a row, and whatever is indented under them, of which one opens an indented block."""
    block: list[Box] = []
    for line in [*lines, None]:
        if line and line.kind == "prose":
            is_inside = block and line.left - block[0].left > line.size / 3 and line.top > block[-1].top
            is_comment = line.text.startswith(("#", "//"))
            if is_comment or ((is_inside or _STATEMENT.fullmatch(line.text)) and not _SENTENCE.match(line.text)):
                block.append(line)
                continue
        is_code = 2 * sum(bool(_STATEMENT.fullmatch(box.text)) for box in block) > len(block) and any(
            _OPENS_BLOCK.search(a.text) and a.size / 3 < b.left - a.left < 5 * a.size for a, b in pairwise(block)
        )
        yield from _in_levels(block) if is_code else block
        yield from [line] if line else []
        block = []


def _in_levels(block: list[Box]) -> Iterator[Box]:
    """A space has no known width here, and OCR's places are rough, so a level is four spaces, or two in YAML."""
    indents = _indents(block)
    levels = [b for a, b in pairwise(sorted(indents)) if b - a > block[0].size / 3]
    step = "  " if any(line.text.startswith("- ") for line in block) else "    "
    for line, indent in zip(block, indents, strict=True):
        text = step * sum(level <= indent for level in levels) + line.text
        yield line._replace(left=block[0].left, margin=block[0].margin, text=text, kind="code")
