"""The little of CSS that changes what a page says. Exported pages strike out and raise their text by class."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

_DECLARATION = re.compile(
    r"(?<![\w-])(text-decoration|vertical-align|white-space|font-family|list-style|display"
    r"|position|top|bottom|border-bottom|width|min-width)(?:-line|-type)?\s*:([^;!]*)"
)
_NAME = re.compile(r"[.#]?[\w-]+")
_PLAIN_SELECTOR = re.compile(r"[\w\s.#>-]*[\w-]")  # tags, classes and ids, with no states or attributes
# Tailwind's and Bootstrap's classes, whose stylesheets are often on a CDN.
_FRAMEWORKS = """
.line-through, .text-decoration-line-through { text-decoration: line-through } .overline { text-decoration: overline }
.flex, .d-flex, .grid, .d-grid { display: flex } .inline-flex, .d-inline-flex, .inline-grid { display: inline-flex }
"""
_POINTS = {"pt": 1, "px": 0.75, "em": 12, "rem": 12, "ex": 6, "%": 0.12}


class _Rule(NamedTuple):
    rank: tuple[int, ...]  # CSS's specificity, then the order in the sheet
    names: frozenset[str]
    ancestors: frozenset[str]
    style: dict[str, str]


def declarations(css: str) -> dict[str, str]:
    return {name: setting.strip() for name, setting in _DECLARATION.findall(css.lower())}


def points(length: str) -> float:
    found = re.fullmatch(r"([-+]?\d*\.?\d+)(\D+)", length)
    return float(found[1]) * _POINTS.get(found[2], 0) if found else 0


def rise(style: Mapping[str, str]) -> float:
    """How many points an inline element stands above its line."""
    offset = -points(style.get("top", "")) or points(style.get("bottom", ""))
    return points(style.get("vertical-align", "")) + offset * (style.get("position") == "relative")


def names_of(tag: str, attributes: Mapping[str, str]) -> set[str]:
    """What a selector may call an element."""
    return {tag, f"#{attributes.get('id', '')}", *(f".{name}" for name in attributes.get("class", "").split())}


class Stylesheet:
    def __init__(self) -> None:
        self._rules: dict[str, list[_Rule]] = defaultdict(list)  # by the last name in their selector
        self._count = 0
        self.ancestor_names: set[str] = set()  # those that some rule asks for
        self.add(_FRAMEWORKS)

    def add(self, css: str) -> None:
        for rule in re.sub(r"(?s)/\*.*?(?:\*/|$)|<!--|-->", "", css).split("}"):
            head, _, body = rule.rpartition("{")
            if not (style := declarations(body)):
                continue
            for selector in map(str.strip, re.split("[{;]", head)[-1].split(",")):
                if _PLAIN_SELECTOR.fullmatch(selector):
                    *outer, own = selector.replace(">", " ").split()
                    names, ancestors = _NAME.findall(own), frozenset(_NAME.findall(" ".join(outer)))
                    self._count += 1
                    rank = (selector.count("#"), selector.count("."), len(outer), self._count)
                    self._rules[names[-1]].append(_Rule(rank, frozenset(names), ancestors, style))
                    self.ancestor_names |= ancestors

    def style(self, names: set[str], ancestors: frozenset[str]) -> dict[str, str]:
        rules = (rule for name in names for rule in self._rules.get(name, ()))
        matching = sorted(rule for rule in rules if rule.names <= names and rule.ancestors <= ancestors)
        return {name: setting for rule in matching for name, setting in rule.style.items()}
