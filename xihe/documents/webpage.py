"""HTML: the text that a browser would show, without the site's menus."""

import re
import warnings
from pathlib import Path

import lxml  # noqa: F401  # bs4 would report its absence as a fault of the file
from bs4 import BeautifulSoup, NavigableString, Tag, UnusualUsageWarning
from bs4.element import PageElement, PreformattedString

from xihe.documents.plain import decode
from xihe.documents.reflow import space_between, table_row

_UNSEEN = {"title", "script", "style", "noscript", "template", "svg", "iframe", "select", "button", "rt", "rp", "nav"}
_BLOCK = re.compile(
    "address|article|aside|blockquote|br|caption|center|d[dlt]|details|div|fieldset|figcaption|figure|footer|form"
    "|h[1-6r]|header|li|main|[ou]l|p|section|summary|table"
)
_KEPT_SPACE = "\xa0"  # no-break spaces survive as they do in a browser, and become plain ones later


def read_html(path: Path) -> str:
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):  # XHTML is read as HTML on purpose
        page = BeautifulSoup(decode(path), "lxml")
    texts: dict[int, str] = {}
    for node in reversed([page, *page.descendants]):  # children first. Unclosed tags nest too deeply for recursion.
        children = node.contents if isinstance(node, Tag) else []
        texts[id(node)] = _text(node, [texts.pop(id(child)) for child in children])
    lines = (re.sub(" +", " ", line).strip(" ") for line in texts[id(page)].split("\n"))
    return "\n".join(line for line in lines if line)


def _is_boilerplate(tag: Tag) -> bool:
    if tag.name in _UNSEEN or tag.has_attr("hidden") or tag.get("role") in ("navigation", "banner", "contentinfo"):
        return True
    if tag.name == "footer" and not tag.find_parent(["article", "main", "blockquote"]):
        return True
    return bool(re.search(r"(?i)display:\s*none", str(tag.get("style"))))


def _text(node: PageElement, parts: list[str]) -> str:
    if isinstance(node, NavigableString):
        return "" if isinstance(node, PreformattedString) else _collapse(node)  # comments and the doctype
    if not isinstance(node, Tag) or _is_boilerplate(node):
        return ""
    if node.name == "pre":
        pieces = ("\n" if getattr(item, "name", None) == "br" else item for item in node.descendants)
        return "\n" + "".join(piece for piece in pieces if isinstance(piece, str)).replace(" ", _KEPT_SPACE) + "\n"
    if node.name == "tr":
        cells = (part for part, child in zip(parts, node.contents, strict=True) if isinstance(child, Tag))
        return f"\n{table_row(cells)}\n"
    inside = "".join(parts)
    if node.name == "sup" and inside.isdecimal():  # 10<sup>3</sup> is not 103
        return f"^{inside}"
    if node.name == "li" and inside.strip():
        inside = "- " + inside.lstrip()
    return f"\n{inside}\n" if _BLOCK.fullmatch(node.name) else inside


def _collapse(text: str) -> str:
    def gap(found: re.Match[str]) -> str:
        start, end = found.span()
        return space_between(text[max(start - 2, 0) : start], text[end : end + 2]) if "\n" in found[0] else " "

    return re.sub(r"[ \t\r\n\f]+", gap, text)
