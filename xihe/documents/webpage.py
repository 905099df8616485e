"""HTML: the text that a browser would show, without the site's menus. The page is read as a stream of tags."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote

import webencodings  # type: ignore[import-untyped]
from bs4.dammit import EncodingDetector
from lxml import etree

from xihe.data.marks import LOWERED, NOTE, RAISED, STRUCK, report, wrap
from xihe.documents.blanks import UNDERLINED
from xihe.documents.cells import Cell, table_lines
from xihe.documents.equations import drawn_latex, mathml_latex
from xihe.documents.html_blocks import COUNTDOWN, KEEP_SPACES, ItemList, Lines, Table, integer
from xihe.documents.inline import EQUATION, PICTURE, PICTURES, in_font
from xihe.documents.latex import formula
from xihe.documents.plain import decoded
from xihe.documents.stylesheet import Stylesheet, declarations, names_of, points, rise

Attributes = Mapping[str, str]

_UNSEEN = {"title", "script", "style", "noscript", "template", "svg", "iframe", "datalist", "rt", "rp", "nav"}
_UNSEEN |= {".katex-html", ".MathJax_Preview"}  # a formula's second copy
_UNSEEN |= {".linenos", ".lineno", ".pre-numbering", ".hljs-ln-numbers", ".line-numbers-rows"}  # beside code
_FORMULAS = {"mjx-container", ".katex-mathml", ".MathJax", ".MathJax_SVG", ".MathJax_CHTML"}  # as they were drawn
_FORMULAS |= {".MathJax_Display", ".MathJax_SVG_Display", ".MJXc-display"}
_NO_SOURCE = "formula(s) saved without their source, each marked [equation]"
_UNSEEN_ROLES = {"navigation", "banner", "contentinfo", "doc-pagebreak", "pagebreak"}
_ARTICLES = {"article", "aside", "blockquote", "figure", "main", "section"}  # a footer in one is part of the text
_BLOCK = re.compile(
    "address|article|aside|blockquote|br|caption|center|d[dlt]|details|div|fieldset|figcaption|figure|footer|form"
    "|h[1-6r]|header|legend|li|main|[ou]l|p|pre|section|summary|table|t[dhr]"
)
_NUMERALS = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman", "cjk-ideographic": "chinese"}
_NUMERALS |= {f"{case}-{kind}": f"{case}Letter" for case in ("lower", "upper") for kind in ("alpha", "latin")}
_NUMERALS |= {"lower-roman": "lowerRoman", "upper-roman": "upperRoman"}
_AROUND = {"q": ("“", "”"), "button": (" ", " "), "label": (" ", " ")}
_SCRIPT = re.compile(r"[-+−–.\dA-Za-z]{1,4}\s*")  # an exponent or an index
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f]")  # not allowed in an element tree
_ICON = re.compile(r"\b(?:fa|bi|mdi|icon|glyphicon)-(?:(check|tick|ok)|times|xmark|x|cross|close)\b")


def read_html(path: Path, note: Callable[[str], None]) -> Iterator[str]:
    left_out: Counter[str] = Counter()
    with path.open("rb") as raw:
        yield from page_text(raw, partial(_saved_stylesheet, path.parent), left_out)
    report(left_out, note)


def _saved_stylesheet(folder: Path, href: str) -> bytes:
    """A browser saves a page's stylesheets beside it. Nothing is fetched."""
    name = unquote(re.split("[?#]", href)[0])
    is_relative = re.fullmatch(r"[^/\\:][^:]{0,200}\.css", name)
    return (folder / name).read_bytes() if is_relative and (folder / name).is_file() else b""


def page_text(raw: IO[bytes], load: Callable[[str], bytes], left_out: Counter[str]) -> Iterator[str]:
    """`load` gives the bytes of a linked stylesheet."""
    page = _Page(load, left_out)
    parser = etree.HTMLParser(target=page, huge_tree=True)
    parser.feed("")
    for piece in decoded(raw, _declared_encoding(raw)):
        parser.feed(piece)
        yield from page.lines.take()
    parser.close()
    yield from page.lines.take()


def _declared_encoding(raw: IO[bytes]) -> str | None:
    """As a browser understands the label: gb2312 means GBK. None for Unicode, which is known by its bytes.

    An editor that saves a page as UTF-8 leaves the old label in it.
    """
    head = raw.read(1 << 16)
    raw.seek(0)
    declared = webencodings.lookup(EncodingDetector.find_declared_encoding(head, True, True) or "utf-8")
    is_utf8 = not head.isascii() and "\ufffd" not in head.decode(errors="replace")[:-1]
    if not declared or declared.name.startswith("utf") or is_utf8:
        return None
    return "gb18030" if declared.name == "gbk" else str(declared.codec_info.name)


class _Context(NamedTuple):
    """What an element hands down to those inside it."""

    write_to: Lines | None  # None where text is unseen
    ancestors: frozenset[str] = frozenset()
    marks: tuple[str, ...] = ()
    shift: str = ""  # the marks for text that is moved off its line, if it looks like an exponent or an index
    font: str = ""
    is_struck: bool = False
    is_underlined: bool = False
    is_flex: bool = False  # its children stand apart, with no space written between them
    preformatted: bool = False
    link: str = ""
    in_cell: bool = False
    items: ItemList | None = None
    table: Table | None = None


class _Page:
    """The parser's target. Each element is a generator, which runs up to its `yield` at the start tag and on from there
    at the end tag. Unclosed tags nest too deeply for recursion."""

    def __init__(self, load: Callable[[str], bytes], left_out: Counter[str]) -> None:
        self.lines = Lines(left_out)
        self._load, self._left_out = load, left_out
        self._stylesheet = Stylesheet()
        self._open: list[tuple[_Context, Iterator[_Context]]] = [(_Context(self.lines), iter(()))]
        self._tree: etree.TreeBuilder | None = None  # of an element that is read whole
        self._panels: set[str] = set()  # ids of what a click unfolds
        self._last_text = ""
        self._base_shift = ""  # that of the latest ordinary text, for a whole line may be moved
        self._drawn = ""  # what was written for the latest drawn formula, until other text follows

    def start(self, tag: str, attributes: Attributes) -> None:
        element = self._subtree(tag, attributes) if self._tree else self._element(tag, attributes, self._open[-1][0])
        self._open.append((next(element), element))

    def end(self, _tag: str) -> None:
        next(self._open.pop()[1], None)

    def data(self, text: str) -> None:
        if self._tree:
            self._tree.data(_CONTROL.sub("", text))
        else:
            self._write(text, self._open[-1][0])

    def close(self) -> None:
        while len(self._open) > 1:
            self.end("")
        self.lines.end_line()

    def _write(self, text: str, context: _Context) -> None:
        if context.write_to is None or not text or (text in ("#", "¶") and "#" in context.link):  # a heading's anchor
            return
        if context.is_struck:
            context.write_to.pieces.append(STRUCK * bool(text.strip()))
            return
        if text.strip():
            self._last_text, self._drawn = text.strip(), ""
        is_underlined = context.is_underlined and not (context.link or context.preformatted or "\n" in text)
        follows_text = any(piece[-1:].strip() for piece in context.write_to.pieces[-1:])
        all_marks = context.marks
        if context.shift not in ("", self._base_shift) and follows_text and _SCRIPT.fullmatch(text):
            all_marks = all_marks or (context.shift,)
        else:
            self._base_shift = context.shift
        text = in_font(text, context.font)
        if context.preformatted:
            context.write_to.has_code = True
            text = text.translate(KEEP_SPACES)
        for marks in reversed(all_marks):
            text = wrap(text, NOTE if marks == RAISED and "#" in context.link else marks)
        context.write_to.pieces.append(wrap(text, UNDERLINED * is_underlined))

    def _subtree(self, tag: str, attributes: Attributes) -> Iterator[_Context]:
        tree = self._tree
        assert tree
        name = re.sub(r".*:|\W", "", tag) or "_"
        tree.start(
            name, {key: _CONTROL.sub("", attributes[key]) for key in attributes if re.fullmatch("[a-z][a-z-]*", key)}
        )
        yield self._open[-1][0]
        tree.end(name)

    def _element(self, tag: str, attributes: Attributes, outer: _Context) -> Iterator[_Context]:
        if tag == "link" and "stylesheet" in attributes.get("rel", "").lower():
            self._stylesheet.add(self._load(attributes.get("href", "")).decode("utf-8-sig", "replace"))
        names = names_of(tag, attributes)
        style = self._stylesheet.style(names, outer.ancestors) | declarations(attributes.get("style", ""))
        context = self._inherit(tag, attributes, names, style, outer)
        is_tex = tag == "script" and attributes.get("type", "").startswith("math/tex")
        is_drawn = bool(names & _FORMULAS) or (tag in ("span", "section") and "data-formula" in attributes)
        if tag in ("style", "select", "svg") or tag.rpartition(":")[2] == "math" or is_tex or is_drawn:
            self._tree = etree.TreeBuilder()
            yield from self._subtree(tag, attributes)
            root, self._tree = self._tree.close(), None
            if is_drawn or root.find(".//*[@data-mml-node]") is not None:
                self._drawn_formula(root, outer if tag == "svg" else context)
            elif tag == "svg":
                self._write(self._stand_in(tag, attributes, outer), outer)
            else:
                if is_tex and outer.write_to and outer.write_to.pieces[-1:] == [self._drawn]:  # MathJax 2 keeps both
                    self._left_out[_NO_SOURCE] -= outer.write_to.pieces.pop() == EQUATION
                self._write(self._whole_element(root), outer if is_tex else context)
            return
        if (lines := context.write_to) is None:
            yield context
            return
        is_block = _BLOCK.fullmatch(tag) or style.get("display") == "block"
        is_block = is_block or (style.get("display") in ("flex", "grid", "table-row") and not context.preformatted)
        if tag == "br" and outer.preformatted:
            self._write("\n", outer)
        elif is_block:
            lines.end_line()
        self._write(self._stand_in(tag, attributes, outer), context)
        if tag in ("table", "thead", "tbody", "tfoot", "tr", "td", "th"):
            yield from self._table_part(tag, attributes, context, lines)
        elif tag in ("ol", "ul", "li"):
            yield from self._list_part(tag, attributes, style, context, lines)
        else:
            before, after = _AROUND.get(tag, ("", ""))
            if not is_block and style.get("text-decoration", "").split()[:1] == ["overline"]:
                before, after = r"\overline{", "}"
            elif context.is_underlined and not is_block and points(style.get("width") or style.get("min-width", "")):
                after = "  "  # a blank that is drawn as an empty box
            gap = " " * ((outer.is_flex or style.get("display") == "table-cell") and context.marks == outer.marks)
            self._write(gap, outer)
            self._write(before, context)
            yield context
            self._write(after, context)
            self._write(gap, outer)
        if is_block and tag != "br":
            lines.end_line()

    def _inherit(
        self, tag: str, attributes: Attributes, names: set[str], style: dict[str, str], outer: _Context
    ) -> _Context:
        if outer.write_to is None:
            return outer
        self._panels.update(attributes.get("aria-controls", "").split())
        is_struck = tag in ("del", "s", "strike") or "line-through" in style.get("text-decoration", "")
        height = {"sup": "super", "sub": "sub"}.get(tag) or style.get("vertical-align", "")
        marks = None if _BLOCK.fullmatch(tag) else {"super": RAISED, "sub": LOWERED}.get(height)
        if "noteref" in attributes.get("epub:type", "") + attributes.get("role", "") and not outer.marks:
            marks = NOTE
        font = style.get("font-family") or attributes.get("face") or outer.font
        spacing = style.get("white-space", "pre" if tag in ("pre", "textarea", "xmp") else "")
        is_inline = not _BLOCK.fullmatch(tag)
        is_underlined = tag == "u" or "underline" in style.get("text-decoration", "")
        is_ruled = is_inline and re.search("solid|dotted|dashed", style.get("border-bottom", ""))
        shift = RAISED if rise(style) >= 2 else LOWERED if rise(style) <= -2 else outer.shift
        return outer._replace(
            write_to=None if self._is_unseen(tag, attributes, names, outer) else outer.write_to,
            is_struck=outer.is_struck or is_struck,
            is_underlined=bool(outer.is_underlined or is_underlined or is_ruled),
            is_flex=style.get("display", "").endswith(("flex", "grid")) and "pre" not in outer.ancestors | {tag},
            shift=shift if is_inline else "",
            ancestors=outer.ancestors | (names & self._stylesheet.ancestor_names) | (names & {*_ARTICLES, "pre"}),
            marks=(*outer.marks, marks)[-4:] if marks and outer.marks[-1:] != (NOTE,) else outer.marks,
            font=font.partition(",")[0].strip("'\" "),
            preformatted=outer.preformatted or tag == "pre" or spacing.startswith(("pre", "break-spaces")),
            link=attributes.get("href", "") if tag == "a" else outer.link,
        )

    def _is_unseen(self, tag: str, attributes: Attributes, names: set[str], outer: _Context) -> bool:
        roles = {attributes.get("role", ""), *attributes.get("epub:type", "").split()}
        if names & _UNSEEN or roles & _UNSEEN_ROLES or (tag == "footer" and not outer.ancestors & _ARTICLES):
            return True
        if tag == "button" and (outer.preformatted or attributes.get("type") in ("submit", "reset")):  # Copy, Send
            return True
        if "hidden" not in attributes and declarations(attributes.get("style", "")).get("display") != "none":
            return False
        # A folded answer or a tab is hidden only until the reader clicks.
        is_panel = attributes.get("id") in self._panels or roles & {"region", "tabpanel"}
        is_answer = _BLOCK.fullmatch(tag) and re.search(r"[?？]\W{0,3}$", self._last_text[-4:])
        return not (is_panel or is_answer or attributes.get("hidden") == "until-found" or tag in ("html", "body"))

    def _whole_element(self, root: etree._Element) -> str:
        if root.tag == "style":
            self._stylesheet.add(root.text or "")
            return ""
        if root.tag == "select":
            return "".join(f" {option.text or ''} " for option in root.iterfind(".//option[@selected]"))
        return formula((root.text or "") if root.tag == "script" else mathml_latex(root))

    def _drawn_formula(self, root: etree._Element, context: _Context) -> None:
        latex = drawn_latex(root)
        self._left_out[_NO_SOURCE] += not latex and context.write_to is not None
        self._write(text := formula(latex) or EQUATION, context)
        self._drawn = text

    def _stand_in(self, tag: str, attributes: Attributes, outer: _Context) -> str:
        """The words for what is drawn: a ticked box, a formula's picture, the icon that is a table cell's value."""
        classes = attributes.get("class", "")
        if tag == "input":
            if (kind := attributes.get("type", "text").lower()) in ("checkbox", "radio"):
                return "" if "toggle" in classes else "☑ " if "checked" in attributes else "☐ "
            return f" {attributes.get('value', '')} " if kind in ("text", "number", "date") else ""
        if tag == "img":
            if (alt := attributes.get("alt", "").strip()) and re.search(
                r"(?i)math|\b(?:la)?tex\b|equation|formula", classes
            ):
                return "" if self._last_text == f"${alt}$" else f"${alt.strip('$')}$"
            follows_text = outer.write_to and any(piece.strip() for piece in outer.write_to.pieces[-8:])
            if not (outer.in_cell or follows_text) or outer.link or outer.preformatted:
                return ""
            if alt:
                return f" {alt} "
            # An empty alt declares an ornament, but editors also give one to whatever is pasted into a sentence.
            is_small = 3 < integer(attributes, "height", 20) < 70 and 3 < integer(attributes, "width", 20) < 500
            is_marked = is_small and bool(follows_text or "alt" not in attributes) and not outer.is_struck
            self._left_out[PICTURES] += is_marked
            return PICTURE * is_marked
        if tag in ("i", "svg", "span") and outer.in_cell:
            label = attributes.get("aria-label", "") if tag != "span" or attributes.get("role") == "img" else ""
            icon = _ICON.search(classes)
            return label or ("" if not icon else "✓" if icon[1] else "✗")
        return ""

    def _table_part(self, tag: str, attributes: Attributes, context: _Context, lines: Lines) -> Iterator[_Context]:
        table = context.table
        if tag == "table":
            yield context._replace(table=(table := Table()))
            lines.end_line()
            lines.finished += table_lines(table.rows)
        elif table is None:
            yield context
        elif tag in ("td", "th"):
            if not table.rows:
                table.rows.append([])
            row, inside = table.rows[-1], Lines(self._left_out)
            columns, rows = (max(integer(attributes, name, 1), 0) for name in ("colspan", "rowspan"))
            at = len(row)  # taken now, because an unclosed cell ends after those that follow it
            row.append(Cell("", columns or 1, rows or 1 << 30))  # a rowspan of 0 means all the rest
            yield context._replace(write_to=inside, in_cell=True, items=None)
            row[at] = row[at]._replace(text=inside.close(), is_code=inside.has_code)
        elif tag == "tr":
            table.rows.append([])
            yield context
        else:
            table.end_group()
            yield context
            table.end_group()

    def _list_part(
        self, tag: str, attributes: Attributes, style: dict[str, str], context: _Context, lines: Lines
    ) -> Iterator[_Context]:
        if "pre" in context.ancestors:  # a highlighter's way to number lines of code
            yield context
            return
        if tag == "li":
            lines.label = lines.label.strip(" -") + (context.items or ItemList(None)).next_label(attributes)
            yield context
            lines.end_line()
            lines.label = ""
            return
        kinds = [*style.get("list-style", "").split(), attributes.get("type", "")]
        numerals = next((_NUMERALS[kind] for kind in kinds if kind in _NUMERALS), "decimal" if tag == "ol" else None)
        depth = min(context.items.depth + 1, 8) if context.items else 0
        items = ItemList(numerals, integer(attributes, "start", 1), -1 if "reversed" in attributes else 1, depth)
        if "reversed" not in attributes or "start" in attributes:
            yield context._replace(items=items)
            return
        items.number, inside = None, Lines(self._left_out)
        yield context._replace(items=items, write_to=inside)
        first, *rest = inside.close().split(COUNTDOWN)
        lines.finished += [first, *(f"{len(rest) - at}{item}" for at, item in enumerate(rest))]
