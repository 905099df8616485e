"""What the text at a line's end and start says about the break, and how two lines are put together."""

import re

from xihe.data.characters import WIDE
from xihe.documents.chunking import SENTENCE_END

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
_TOUCHES_CHINESE = re.compile(f"[{WIDE}]")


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
