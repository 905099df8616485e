"""The labels of Word's lists and numbered headings (1., 2.3, 第四条), which the file computes and never stores."""

import re
from functools import lru_cache

from docx.oxml.ns import nsmap
from lxml.etree import XPath, _Element

_DIGITS = "零一二三四五六七八九"
_ROMAN = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")


@lru_cache(maxsize=1024)
def _query(path: str) -> XPath:
    return XPath(f"string({path}/@w:val)", namespaces=nsmap)


def value(node: _Element, path: str) -> str:
    """The w:val at `path`, or an empty string."""
    return str(_query(path)(node))


def _numeral(number: int, style: str) -> str:
    tens, ones = divmod(number, 10)
    if style.startswith(("chinese", "japanese", "taiwanese")) and 0 < number < 100:
        return _DIGITS[tens] * (tens > 1) + "十" * (tens > 0) + _DIGITS[ones] * (ones > 0)
    if style.endswith("Letter") and 0 < number <= 26:
        letters = chr(ord("a") + number - 1)
    elif style.endswith("Roman") and 0 < number < 40:
        letters = "x" * tens + _ROMAN[ones]
    else:
        return "" if style == "none" else str(number)
    return letters.upper() if style.startswith("upper") else letters


class Numbering:
    def __init__(self, definitions: _Element | None) -> None:
        self._definitions = definitions
        self._counts: dict[str, dict[int, int]] = {}  # for each list, the latest number at each depth

    def next_label(self, list_id: str, depth: int) -> str:
        if self._definitions is None or not list_id.isdecimal():
            return ""
        definitions, instance = self._definitions, f"w:num[@w:numId='{list_id}']"
        shape = f"w:abstractNum[@w:abstractNumId='{value(definitions, f'{instance}/w:abstractNumId')}']"

        def setting(level: int, name: str) -> str:
            return value(definitions, f"{shape}/w:lvl[@w:ilvl={level}]/w:{name}")

        def start(level: int) -> int:
            restart = value(definitions, f"{instance}/w:lvlOverride[@w:ilvl={level}]/w:startOverride")
            return int(restart or setting(level, "start") or 1)

        def numeral(found: re.Match[str]) -> str:
            level = int(found[1]) - 1
            return _numeral(counts.setdefault(level, start(level)), setting(level, "numFmt"))

        if setting(depth, "numFmt") == "bullet":
            return "- "
        counts = {level: count for level, count in self._counts.get(list_id, {}).items() if level <= depth}
        counts[depth] = counts[depth] + 1 if depth in counts else start(depth)
        self._counts[list_id] = counts
        label = re.sub(r"%(\d)", numeral, setting(depth, "lvlText"))
        return label + " " * bool(label and label[-1] not in "、）")
