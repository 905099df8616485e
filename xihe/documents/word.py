"""Word files. The XML is walked in order, because python-docx's own lists of paragraphs and cells repeat merged
cells and miss text boxes, content controls, tracked insertions and equations."""

import zipfile
from pathlib import Path

import docx
from docx.document import Document
from docx.oxml import parse_xml
from docx.oxml.ns import qn
from lxml.etree import QName, _Element

from xihe.documents.equations import latex
from xihe.documents.limits import MAX_UNPACKED_BYTES, Unreadable, require_within
from xihe.documents.numbering import Numbering, value
from xihe.documents.reflow import table_row

_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # the container of .doc files, and of any Office file with a password
# Formatting, deleted and moved text, pronunciation guides, and the second copy of a text box kept for old Words.
_UNSEEN = {"pPr", "rPr", "sdtPr", "del", "moveFrom", "rt", "Fallback"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_GREEK = dict(zip("abcdefghiklmnpqrstuwxyzDFGLPQSWXY", "αβχδεφγηικλμνπθρστυωξψζΔΦΓΛΠΘΣΩΞΨ", strict=True))


def read_word(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(4) == _OLD_OFFICE:
            raise Unreadable("it is encrypted, or an old .doc. Save it as a .docx without a password")
        with zipfile.ZipFile(file) as archive:  # zipfile never unpacks more than an entry declares
            require_within(sum(entry.file_size for entry in archive.infolist()), MAX_UNPACKED_BYTES, "bytes unpacked")
        document = docx.Document(file)
    walker = _Walker(document)
    roots = [document.element.body, _part(document, "footnotes"), _part(document, "endnotes")]
    return "".join(walker.text(root) for root in roots if root is not None)


def _part(document: Document, name: str) -> _Element | None:
    links = (link for link in document.part.rels.values() if link.reltype.endswith(f"/{name}"))
    return next((parse_xml(link.target_part.blob) for link in links), None)


def _list_place(node: _Element) -> tuple[str, str]:
    return value(node, "w:pPr/w:numPr/w:numId"), value(node, "w:pPr/w:numPr/w:ilvl")


class _Walker:
    def __init__(self, document: Document) -> None:
        styles = {style.get(qn("w:styleId")): style for style in document.styles.element.iter(qn("w:style"))}
        self._contents_styles = {key for key, style in styles.items() if value(style, "w:name").startswith("toc ")}
        self._list_styles = {key: _list_place(style) for key, style in styles.items()}
        self._numbering = Numbering(_part(document, "numbering"))

    def text(self, node: _Element) -> str:
        name = QName(node).localname if isinstance(node.tag, str) else None  # a comment in the XML has none
        if name is None or name in _UNSEEN:
            return ""
        match name:
            case "t":
                return node.text or ""
            case "sym":  # the Symbol font draws Greek letters for Latin codes
                code = int(node.get(qn("w:char"), "0"), 16) & 0xFF
                return _GREEK.get(chr(code), "") if node.get(qn("w:font")) == "Symbol" else ""
            case "oMath":
                return f"${latex(node)}$"
            case "r":
                return self._run(node)
            case "p":
                return self._paragraph(node)
            case "tr":
                row = table_row(self.text(cell) for cell in node if cell.tag in (qn("w:tc"), qn("w:sdt")))
                return row and row + "\n"
            case "txbxContent":
                return "\n" + self._inside(node)
        return _CHARACTERS.get(name) or self._inside(node)

    def _inside(self, node: _Element) -> str:
        return "".join(map(self.text, node))

    def _run(self, run: _Element) -> str:
        hidden = run.find(f"{qn('w:rPr')}/{qn('w:vanish')}")
        if hidden is not None and hidden.get(qn("w:val")) not in ("0", "false"):
            return ""
        text = self._inside(run)
        is_power = text.isdecimal() and value(run, "w:rPr/w:vertAlign") == "superscript"
        return "^" * is_power + text

    def _paragraph(self, paragraph: _Element) -> str:
        style = value(paragraph, "w:pPr/w:pStyle")
        if style in self._contents_styles:  # the headings a second time, with page numbers
            return ""
        own = _list_place(paragraph)
        list_id, depth = own if own[0] else self._list_styles.get(style, own)
        label = self._numbering.next_label(list_id, int(depth or 0))
        text = self._inside(paragraph)
        return f"{label}{text}\n" if text.strip() else ""
