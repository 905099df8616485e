"""Word files. The XML is walked in order, a paragraph at a time. python-docx's lists of paragraphs and cells miss text
boxes, content controls, tracked insertions and equations, and it holds the whole file in memory."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from lxml import etree
from lxml.etree import _Element

from xihe.data.marks import LOWERED, NOTE, RAISED, STRUCK, report, spell_out, wrap
from xihe.documents.archive import XML_OPTIONS, Archive, attribute, find, name_of, setting
from xihe.documents.blanks import UNDERLINED, show_blanks
from xihe.documents.cells import Cell, table_lines
from xihe.documents.equations import field_latex, office_latex
from xihe.documents.inline import EQUATION, PICTURE, PICTURES, in_font, is_symbol_code
from xihe.documents.latex import formula
from xihe.documents.numbering import Numbering
from xihe.documents.slides import graphic_text

# Deleted and moved text, pronunciation guides, and the second copy of a text box kept for old Words.
_UNSEEN = {"del", "moveFrom", "rt", "Fallback"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_OFF = (None, "0", "false", "off")
Format = dict[str, str]  # a run's or a paragraph's properties, by name


def read_word(path: Path, note: Callable[[str], None]) -> Iterator[str]:
    with Archive(path) as archive:
        part = archive.main_part("document")
        walker = _Walker(archive, part)
        with archive.open(part) as file:
            for _, node in etree.iterparse(file, **XML_OPTIONS):
                if (parent := node.getparent()) is not None and name_of(parent) == "body":
                    yield walker.text(node)
                    node.clear()
                    del parent[: parent.index(node)]
        yield from walker.notes()
    report(walker.left_out, note)


def _format(node: _Element) -> Format:
    """What a style, a paragraph or a run sets by itself."""
    found: Format = {}
    for item in node.iterfind("{*}rPr/*"):
        if (name := name_of(item)) == "rFonts":
            found |= {key.rpartition("}")[2].removesuffix("Theme"): font for key, font in item.items()}
        else:
            found[name] = attribute(item, "val")
    return found | {name_of(item): attribute(item, "val") for item in node.iterfind("{*}pPr/{*}numPr/*")}


def _styles(root: _Element | None) -> dict[str, Format]:
    """Each style's name, and its format with all that it inherits."""
    nodes = {attribute(node, "styleId"): node for node in ([] if root is None else root.iterfind("{*}style"))}
    styles = {}
    for key, node in nodes.items():
        styles[key], seen, base = {"name": setting(node, "name") or ""}, set(), key
        while base in nodes and base not in seen:
            seen.add(base)
            styles[key] = _format(nodes[base]) | styles[key]
            base = setting(nodes[base], "basedOn") or ""
    return styles


def _within(node: _Element, name: str) -> Iterator[_Element]:
    """A table's rows or a row's cells, also those inside content controls."""
    for child in node:
        if name_of(child) == name:
            yield child
        elif name_of(child) in ("sdt", "sdtContent", "customXml"):
            yield from _within(child, name)


class _Walker:
    def __init__(self, archive: Archive, part: str) -> None:
        self.left_out: Counter[str] = Counter()
        self._archive, self._part = archive, part
        self._styles = _styles(archive.related_xml(part, "styles"))
        self._numbering = Numbering(archive.related_xml(part, "numbering"))
        self._paragraph_style: Format = {}
        self._cited: dict[tuple[str, str], int] = {}  # the number of each footnote and endnote
        self._field_code = ""

    def notes(self) -> Iterator[str]:
        roots = (self._archive.related_xml(self._part, kind) for kind in ("footnotes", "endnotes"))
        notes = {(name_of(node), attribute(node, "id")): node for root in roots if root is not None for node in root}
        for key, number in list(self._cited.items()):
            if key in notes:
                yield f"[{number}] {self._inside(notes[key]).lstrip()}"

    def text(self, node: _Element) -> str:
        name = name_of(node)
        if name in _UNSEEN or name.endswith("Pr"):
            return ""
        match name:
            case "r":
                return self._run(node)
            case "p":
                return self._paragraph(node)
            case "oMath":
                return formula(office_latex(node, self._run).replace(STRUCK, ""))
            case "oMathPara":
                return "\n".join(filter(None, map(self.text, node)))
            case "tbl":
                return "".join(table_lines(self._rows(node)))
            case "txbxContent":
                return "\n" + self._inside(node)
            case "graphicData" if find(node, "chart") is not None or find(node, "relIds") is not None:
                return graphic_text(node, self._archive, self._part, self.left_out)
            case "OLEObject" if attribute(node, "ProgID").startswith("Equation"):
                self.left_out["MathType equation(s), each marked [equation]"] += 1
                return EQUATION
            case "inline" | "pict" if _is_among_words(node):
                self.left_out[PICTURES] += 1
                return PICTURE
            case "OLEObject" | "altChunk":
                self.left_out["embedded file(s)"] += 1
        return _CHARACTERS.get(name) or self._inside(node)

    def _inside(self, node: _Element) -> str:
        return "".join(map(self.text, node))

    def _paragraph(self, paragraph: _Element) -> str:
        style = self._styles.get(setting(paragraph, "pPr/pStyle") or "", {})
        if style.get("name", "").lower().startswith("toc ") and style["name"][-1].isdigit():
            return ""  # the headings a second time, with page numbers
        place = style | _format(paragraph)
        is_deleted = any(find(paragraph, f"pPr/rPr/{change}") is not None for change in ("del", "moveFrom"))
        label = "" if is_deleted else self._numbering.next_label(place.get("numId", ""), int(place.get("ilvl") or 0))
        outer, self._paragraph_style = self._paragraph_style, style  # a text box has paragraphs inside a paragraph
        text = spell_out(show_blanks(self._inside(paragraph)), self.left_out)
        self._paragraph_style = outer
        return f"{label}{text}\n" if text.strip() else ""

    def _run(self, run: _Element) -> str:
        own = _format(run)
        form = self._paragraph_style | self._styles.get(own.get("rStyle", ""), {}) | own
        if form.get("vanish") not in _OFF:
            return ""
        if form.get("strike") not in _OFF or form.get("dstrike") not in _OFF:
            return STRUCK * bool(run.findtext("{*}t", "").strip())
        marks = {"superscript": RAISED, "subscript": LOWERED}.get(form.get("vertAlign", ""), "")
        if not marks and re.fullmatch(r"[-+−]?\d*", run.findtext("{*}t", "")):
            marks = _raised_by_hand(run, own)
        if marks == RAISED and name_of(run.getparent()) == "hyperlink":
            marks = NOTE
        underline = "" if form.get("u", "") in ("", "none", "words") else UNDERLINED
        pieces = []
        for child in run:
            if (name := name_of(child)) in ("footnoteReference", "endnoteReference"):
                key = name.removesuffix("Reference"), attribute(child, "id")
                pieces.append(f"[{self._cited.setdefault(key, len(self._cited) + 1)}]")
            elif (characters := self._characters(child, form)) is not None:
                pieces.append(wrap(wrap(characters, marks), underline))
            elif name == "tab":
                stops = run.getparent().iterfind("{*}pPr/{*}tabs/{*}tab")
                is_ruled = {attribute(stop, "leader") for stop in stops} == {"underscore"}
                pieces.append(wrap("\t", UNDERLINED if is_ruled else underline))
            else:
                pieces.append(self.text(child))
        return "".join(pieces)

    def _characters(self, node: _Element, form: Format) -> str | None:
        match name_of(node):
            case "t":
                text = node.text or ""
                if any(map(is_symbol_code, text)):
                    text = in_font(in_font(text, form.get("hAnsi", "")), form.get("eastAsia", ""))
                return in_font(text, form.get("ascii", ""))
            case "sym":
                symbol = in_font(chr(int(attribute(node, "char", "20"), 16)), attribute(node, "font"))
                self.left_out["symbol(s) of an unknown font, each marked [symbol]"] += is_symbol_code(symbol)
                return "[symbol]" if is_symbol_code(symbol) else symbol
            case "AlternateContent" if (emoji := find(node, "Choice/symEx")) is not None:
                return chr(int(attribute(emoji, "char"), 16))
            case "instrText":
                self._field_code += node.text or ""
                return ""
            case "fldChar":
                code, self._field_code = self._field_code.strip(), ""
                return _form_field(node) or _drawn_by_field(code)
        return None

    def _rows(self, table: _Element) -> list[list[Cell]]:
        rows: list[list[Cell]] = []
        merging: dict[int, tuple[list[Cell], int]] = {}  # by column, where the cell above is kept
        for row_node in _within(table, "tr"):
            if find(row_node, "trPr/del") is not None:
                continue
            column = int(setting(row_node, "trPr/gridBefore") or 0)
            row = [Cell("", column)] if column else []
            above, merging = merging, {}
            for node in _within(row_node, "tc"):
                cell = Cell(self._inside(node), max(int(setting(node, "tcPr/gridSpan") or 1), 1))
                if setting(node, "tcPr/vMerge") in ("", "continue") and column in above:
                    top_row, at = merging[column] = above[column]
                    top_row[at] = top_row[at]._replace(rows=top_row[at].rows + 1)
                elif setting(node, "tcPr/hMerge") in ("", "continue") and row:
                    row[-1] = row[-1]._replace(columns=row[-1].columns + cell.columns)
                else:
                    merging[column] = row, len(row)
                    row.append(cell)
                column += cell.columns
            rows.append(row)
        return rows


def _is_among_words(drawing: _Element) -> bool:
    """Is it a small picture in a line of text or in a table's cell? Figures are taller, float, or stand alone."""
    if (shape := drawing.find("{*}shape")) is not None:  # as old Words write it
        found = re.search(r"\bheight:([\d.]+)(pt|in)", style := shape.get("style", ""))
        is_picture = find(shape, "imagedata") is not None and "absolute" not in style
        height = float(found[1]) * (72 if found[2] == "in" else 1) if found else 0
    else:
        is_picture = find(drawing, "graphic/graphicData/pic") is not None
        height = sum(int(extent.get("cy", 0)) for extent in drawing.iterfind("{*}extent")) / 12700  # in points
    run, paragraph = (next(drawing.iterancestors(name), drawing) for name in ("{*}r", "{*}p"))
    if not is_picture or not 3 < height < 50:
        return False
    if next(paragraph.iterancestors("{*}tc"), None) is not None:
        return True
    beside = [paragraph] if height < 25 else run.itersiblings(preceding=True)  # a logo may stand before a title
    return any((text.text or "").strip() for node in beside for text in node.iter("{*}t"))


def _raised_by_hand(run: _Element, own: Format) -> str:
    """A number that stands two points or more above the text before it is an exponent too."""
    if not (height := own.get("position", "")).isdecimal() or int(height) < 4:
        return ""
    earlier = (_format(other).get("position") for other in run.itersiblings("{*}r", preceding=True))
    return RAISED if any(other in (None, "0") for other in earlier) else ""


def _form_field(mark: _Element) -> str:
    if (box := find(mark, "ffData/checkBox")) is not None:
        is_ticked = setting(box, "default" if find(box, "checked") is None else "checked") not in _OFF
        return "☒" if is_ticked else "☐"
    if (menu := find(mark, "ffData/ddList")) is not None and (entries := menu.findall("{*}listEntry")):
        return attribute(entries[int(setting(menu, "result") or setting(menu, "default") or 0)], "val")
    return ""


def _drawn_by_field(code: str) -> str:
    """SYMBOL and EQ fields store no result. Exam papers write their fractions and roots with EQ."""
    if symbol := re.match(r'(?i)symbol (\d+)(?:.*\\f "([^"]*)")?', code):
        return in_font(chr(int(symbol[1])), symbol[2] or "")
    if not re.match(r"(?i)eq\b", code):
        return ""
    if guide := re.search(r"\\o\\ad\(\\s\\up ?\d+\(.*\),(.*)\)", code):  # a character with its pronunciation above it
        return guide[1]
    return formula(field_latex(code[2:]))
