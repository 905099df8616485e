"""Formatting that changes what characters mean, written out as plain text: 10^-3 is not 10-3.

A reader wraps each piece of text in marks, and `spell_out` replaces them once the line is whole, because Word may
store the - and the 3 apart. The marks are Unicode noncharacters, which no document holds.
"""

import re
from collections import Counter
from collections.abc import Callable

RAISED, LOWERED, NOTE = "\ufdd0\ufdd1", "\ufdd2\ufdd3", "\ufdd4\ufdd5"  # each opens and closes
STRUCK = "\ufdd6"  # stands where struck-out text was

_MARKS = RAISED + LOWERED + NOTE
_SEAM = re.compile("|".join(marks[::-1] for marks in (RAISED, LOWERED, NOTE)))
_INNERMOST = re.compile(f"([{_MARKS[::2]}])([^{_MARKS}]*)[{_MARKS[1::2]}]")
_FRACTION = re.compile(rf"(\d?){RAISED[0]}(\d+){RAISED[1]} ?[/⁄] ?{LOWERED[0]}(\d+){LOWERED[1]}")
_ONE_TERM = re.compile(r"[-+−–]?(?:\d+(?:\.\d+)?|[^\W\d_]+)|\d*[-+−–]|\(.*\)")
_RAISED_BY_NATURE = re.compile(r"[®™©℠°′″*†‡]+|TM|[\[［].*[\]］]|[①-⑳]+")
_ORDINAL = re.compile(r"(?:(?<!1)1st|(?<!1)2nd|(?<!1)3rd|\dth|1er|1re|\dème)$")


def wrap(text: str, marks: str) -> str:
    return marks[0] + text + marks[1] if text and marks else text


def spell_out(line: str, left_out: Counter[str]) -> str:
    line, count = re.subn(f"(?:(?<= )|^)(?:{STRUCK} ?)+|{STRUCK}+", "", line)
    left_out["struck-out passage(s)"] += count
    while _SEAM.search(line):
        line = _SEAM.sub("", line)
    line = _FRACTION.sub(lambda found: f"{found[1]} {found[2]}/{found[3]}".lstrip(), line)
    while _INNERMOST.search(line):
        line = _INNERMOST.sub(_spelled, line)
    return line


def _spelled(found: re.Match[str]) -> str:
    mark, padded = found.groups()
    if not (text := padded.strip()):
        return padded
    before = found.string[max(found.start() - 2, 0) : found.start()]
    after = (padded[len(padded.rstrip()) :] + found.string[found.end() : found.end() + 1])[:1]
    runs_on = (text[-1] + after).isascii() and bool(after) and re.fullmatch(r"\d\d|[A-Za-z]{2}", text[-1] + after)
    term = text if _ONE_TERM.fullmatch(text) and not runs_on else f"({text})"
    if mark != LOWERED[0] and (_RAISED_BY_NATURE.fullmatch(text) or _ORDINAL.search(before + text)):
        spelled = text
    elif mark == NOTE[0]:
        spelled = f"[{text}]"
    elif mark == RAISED[0]:
        spelled = f"^{term}"
    elif text.isdecimal() and re.search(r"(?:[A-Z][a-z]?|\))$", before) and after not in (*"0123456789", RAISED[0]):
        spelled = text  # H2O and Ca(OH)2, as everyone types them
    else:
        spelled = f"_{term}"
    return padded.replace(text, spelled)


def report(left_out: Counter[str], note: Callable[[str], None]) -> None:
    if counts := [f"{count:,} {what}" for what, count in left_out.items() if count]:
        note(f"left out {', '.join(counts)}")
