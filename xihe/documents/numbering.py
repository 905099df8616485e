"""The labels of Word's lists and numbered headings (1., 2.3, 第四条), which the file computes and never stores."""

import re

from lxml.etree import _Element

from xihe.documents.archive import attribute, find, setting
from xihe.documents.inline import in_font

_DIGITS = "零一二三四五六七八九"
_ROMAN = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_SERIES = {
    "ideographTraditional": "甲乙丙丁戊己庚辛壬癸",
    "ideographZodiac": "子丑寅卯辰巳午未申酉戌亥",
    "decimalEnclosedCircle": "①②③④⑤⑥⑦⑧⑨⑩⑪⑫⑬⑭⑮⑯⑰⑱⑲⑳",
    "lowerLetter": "abcdefghijklmnopqrstuvwxyz",
    "upperLetter": "ABCDEFGHIJKLMNOPQRSTUVWXYZ",
}


def numeral(number: int, style: str) -> str:
    """`style` is one of Word's names. What it cannot write is written in digits."""
    tens, ones = divmod(number, 10)
    if style.startswith(("chinese", "japanese", "taiwanese")) and 0 < number < 100:
        return _DIGITS[tens] * (tens > 1) + "十" * (tens > 0) + _DIGITS[ones] * (ones > 0)
    if 0 < number <= len(series := _SERIES.get(style.removesuffix("Chinese"), "")):
        return series[number - 1]
    if style.endswith("Roman") and 0 < number < 40:
        letters = "x" * tens + _ROMAN[ones]
        return letters.upper() if style.startswith("upper") else letters
    return "" if style == "none" else f"{number:02}" if style == "decimalZero" else str(number)


def bullet(mark: str, font: str) -> str:
    """A check box, a tick or a cross says something about its item. Any other bullet is a dash."""
    mark = in_font(mark, font)
    return f"{mark} " if re.fullmatch("[☐☑☒□◻✓✔✅✗✘❌🗴-🗹]", mark) else "- "


def _by(name: str, parent: _Element | None, tag: str) -> dict[str, _Element]:
    return {attribute(node, name): node for node in ([] if parent is None else parent.iterfind("{*}" + tag))}


class Numbering:
    """Lists that have one shape also count together, unless one of them says that it starts again."""

    def __init__(self, definitions: _Element | None) -> None:
        self._lists = _by("numId", definitions, "num")
        self._shapes = _by("abstractNumId", definitions, "abstractNum")
        self._list_styles = {setting(shape, "styleLink"): key for key, shape in self._shapes.items()}
        self._counts: dict[str, dict[int, int]] = {}  # for each shape, the latest number at each depth
        self._begun: set[tuple[str, int]] = set()

    def next_label(self, list_id: str, depth: int) -> str:
        instance = self._lists.get(list_id)
        if instance is None or (shape := setting(instance, "abstractNumId") or "") not in self._shapes:
            return ""
        if list_style := setting(self._shapes[shape], "numStyleLink"):
            shape = self._list_styles.get(list_style, shape)
        overrides = _by("ilvl", instance, "lvlOverride")
        levels = _by("ilvl", self._shapes[shape], "lvl")
        for override in overrides.values():
            levels |= _by("ilvl", override, "lvl")

        def of_level(level: int, name: str) -> str | None:
            return setting(levels[str(level)], name) if str(level) in levels else None

        def restart(level: int) -> str | None:
            return setting(overrides[str(level)], "startOverride") if str(level) in overrides else None

        def start(level: int) -> int:
            return int(restart(level) or of_level(level, "start") or 1)

        def written(found: re.Match[str]) -> str:
            level = int(found[1]) - 1
            in_digits = of_level(depth, "isLgl") in ("", "1", "true")  # 1.1 below 第一章
            return numeral(counts.setdefault(level, start(level)), "" if in_digits else of_level(level, "numFmt") or "")

        earlier = self._counts.get(shape, {}).items()
        counts = {level: count for level, count in earlier if level <= depth or of_level(level, "lvlRestart") == "0"}
        goes_on = depth in counts and not (restart(depth) and (list_id, depth) not in self._begun)
        counts[depth] = counts[depth] + 1 if goes_on else start(depth)
        self._counts[shape] = counts
        self._begun.add((list_id, depth))
        if of_level(depth, "numFmt") == "bullet":
            fonts = find(levels[str(depth)], "rPr/rFonts")
            font = "" if fonts is None else attribute(fonts, "ascii")
            return "  " * depth + bullet(of_level(depth, "lvlText") or "", font)
        label = re.sub(r"%(\d)", written, of_level(depth, "lvlText") or "")
        return label + " " * bool(label and label[-1] not in "、）")
