"""PowerPoint files: each slide's title, its shapes in PowerPoint's own reading order, then the speaker's notes."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from lxml.etree import _Element

from xihe.data.marks import LOWERED, NOTE, RAISED, STRUCK, report, spell_out, wrap
from xihe.documents.archive import Archive, attribute, find, name_of
from xihe.documents.blanks import UNDERLINED, show_blanks
from xihe.documents.cells import Cell, table_lines
from xihe.documents.equations import office_latex
from xihe.documents.inline import in_font, is_symbol_code
from xihe.documents.latex import formula
from xihe.documents.numbering import bullet, numeral

_MARGINS = ("dt", "ftr", "hdr", "sldNum")  # placeholders for the date, the footer, the header and the slide's number
_NUMERALS = {"alphaLc": "lowerLetter", "alphaUc": "upperLetter", "romanLc": "lowerRoman", "romanUc": "upperRoman"}
_NUMERALS |= {"circleNum": "decimalEnclosedCircle", "ea1": "chinese"}
_LABELS = {"ParenBoth": "({}) ", "ParenR": "{}) ", "Plain": "{} "}
_ON = ("1", "true")


def read_slides(path: Path, note: Callable[[str], None]) -> Iterator[str]:
    left_out: Counter[str] = Counter()
    with Archive(path) as archive:
        main = archive.main_part("presentation")
        slides = archive.related(main, "slide")
        for entry in archive.xml(main).iterfind("{*}sldIdLst/{*}sldId"):
            part = next(slides[link] for key, link in entry.items() if key.endswith("}id"))
            if (slide := archive.xml(part)).get("show", "1") not in _ON:
                left_out["hidden slide(s)"] += 1
                continue
            pages = [page for page in (slide, archive.related_xml(part, "notesSlide")) if page is not None]
            shapes = [shape for page in pages for shape in page.iterfind("{*}cSld/{*}spTree/*")]
            shapes.sort(key=lambda shape: _placeholder(shape) not in ("title", "ctrTitle"))
            if text := "".join(_text(shape, archive, part, left_out) for shape in shapes):
                yield text + "\n"
    report(left_out, note)


def _placeholder(shape: _Element) -> str | None:
    return None if (found := find(shape, "nvSpPr/nvPr/ph")) is None else found.get("type")


def _text(node: _Element, archive: Archive, part: str, left_out: Counter[str]) -> str:
    name, naming = name_of(node), node.find("*/{*}cNvPr")
    if name == "Fallback" or _placeholder(node) in _MARGINS or (naming is not None and naming.get("hidden") in _ON):
        return ""
    if name == "txBody":
        return _paragraphs(node, left_out)
    if name == "graphicData":
        return graphic_text(node, archive, part, left_out)
    return "".join(_text(child, archive, part, left_out) for child in node)


def graphic_text(graphic: _Element, archive: Archive, part: str, left_out: Counter[str]) -> str:
    """A table, or the words in a SmartArt diagram. Word files hold such graphics too."""
    if (table := find(graphic, "tbl")) is not None:
        rows = [
            [
                Cell(_text(cell, archive, part, left_out), int(cell.get("gridSpan", 1)), int(cell.get("rowSpan", 1)))
                for cell in row.iterfind("{*}tc")
                if cell.get("hMerge") not in _ON and cell.get("vMerge") not in _ON
            ]
            for row in table.iterfind("{*}tr")
        ]
        return "".join(table_lines(rows))
    if (links := find(graphic, "relIds")) is not None:
        diagram = archive.xml(archive.related(part, "diagramData")[attribute(links, "dm")])
        return "\n" + "".join(_paragraphs(body, left_out) for body in diagram.iterfind("{*}ptLst/{*}pt/{*}t"))
    left_out["embedded file(s)" if find(graphic, "chart") is None else "chart(s)"] += 1
    return ""


def _paragraphs(body: _Element, left_out: Counter[str]) -> str:
    lines = []
    counts: dict[int, int] = {}  # at each depth, how many numbered paragraphs have come in a row
    for paragraph in body.iterfind("{*}p"):
        if not (marked := show_blanks("".join(map(_run, paragraph)))).strip():
            continue
        depth = 0 if (properties := find(paragraph, "pPr")) is None else min(int(properties.get("lvl", 0)), 8)
        earlier = counts.get(depth, 0)
        counts = {level: count for level, count in counts.items() if level < depth}
        font = "" if (face := find(paragraph, "pPr/buFont")) is None else face.get("typeface", "")
        label = "" if (mark := find(paragraph, "pPr/buChar")) is None else bullet(mark.get("char", ""), font)
        if (numbered := find(paragraph, "pPr/buAutoNum")) is not None:
            counts[depth] = earlier + 1
            label = _label(numbered.get("type", ""), int(numbered.get("startAt", 1)) + earlier)
        if (text := spell_out(marked, left_out)).strip():
            lines.append(f"{'  ' * depth}{label}{text}\n")
    return "".join(lines)


def _label(scheme: str, number: int) -> str:
    """A scheme's name gives the numerals, then their punctuation: romanLcParenBoth is (iv)."""
    style = next((style for start, style in _NUMERALS.items() if scheme.startswith(start)), "decimal")
    return next((form for end, form in _LABELS.items() if scheme.endswith(end)), "{}. ").format(numeral(number, style))


def _run(run: _Element) -> str:
    match name_of(run):
        case "br":
            return "\n"
        case "oMath":
            return formula(office_latex(run, _run).replace(STRUCK, ""))
        case "m" | "oMathPara" | "AlternateContent" | "Choice":
            return "".join(map(_run, run))
    text = run.findtext("{*}t", "")
    for form in run.iterfind("{*}rPr"):
        if form.get("strike", "noStrike") != "noStrike":
            return STRUCK * bool(text.strip())
        fonts = {name_of(font): font.get("typeface", "") for font in form}
        text = "".join(in_font(char, fonts.get("sym" if is_symbol_code(char) else "latin", "")) for char in text)
        if re.search("[1-9]", baseline := form.get("baseline", "0")):
            raised = RAISED if find(form, "hlinkClick") is None else NOTE
            text = wrap(text, LOWERED if baseline.startswith("-") else raised)
        if form.get("u", "none") not in ("none", "words"):
            text = wrap(text, UNDERLINED)
    return text
