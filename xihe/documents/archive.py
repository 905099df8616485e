"""Word, PowerPoint and EPUB files are zip archives of XML. Only the parts with text are unpacked."""

import posixpath
import zipfile
from pathlib import Path
from urllib.parse import unquote

from lxml import etree
from lxml.etree import _Element

from xihe.documents.limits import MAX_UNPACKED_BYTES, Unreadable, require_within

_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # the container of .doc and .ppt files, and of any Office file with a password
XML_OPTIONS = {"resolve_entities": False, "remove_comments": True, "remove_pis": True}


class Archive(zipfile.ZipFile):
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(4) == _OLD_OFFICE:
                raise Unreadable(f"it is encrypted, or in an old format. Save it as a {path.suffix} without a password")
        super().__init__(path)
        # zipfile never unpacks more than an entry declares.
        require_within(sum(entry.file_size for entry in self.infolist()), MAX_UNPACKED_BYTES, "bytes unpacked")

    def __contains__(self, name: str) -> bool:
        return name in self.NameToInfo

    def xml(self, name: str) -> _Element:
        return etree.fromstring(self.read(name), etree.XMLParser(**XML_OPTIONS))

    def linked(self, part: str, href: str) -> str:
        """The name of the part that a link in `part` leads to."""
        name = posixpath.normpath(posixpath.join("/", posixpath.dirname(part), href.partition("#")[0])).lstrip("/")
        return name if name in self else unquote(name)

    def related(self, part: str, kind: str) -> dict[str, str]:
        """Office's links of one kind from `part`, or from the archive itself for "", by their ids."""
        folder, name = posixpath.split(part)
        if (links := posixpath.join(folder, "_rels", f"{name}.rels")) not in self:
            return {}
        wanted = (link for link in self.xml(links) if link.get("Type").endswith(f"/{kind}"))
        return {link.get("Id"): self.linked(part, link.get("Target")) for link in wanted}

    def related_xml(self, part: str, kind: str) -> _Element | None:
        return next(map(self.xml, self.related(part, kind).values()), None)

    def main_part(self, root: str) -> str:
        """The part that an Office file opens with, if it is of the kind that the file's name promises."""
        (name,) = self.related("", "officeDocument").values()
        with self.open(name) as file:
            _, first = next(etree.iterparse(file, events=("start",), **XML_OPTIONS))
        if name_of(first) != root:
            raise ValueError(f"it holds a {name_of(first)}")
        return name


def name_of(node: _Element) -> str:
    """A tag without its namespace."""
    return node.tag.rpartition("}")[2] if isinstance(node.tag, str) else ""


def attribute(node: _Element, name: str, default: str = "") -> str:
    """By its name alone, because Office's strict and transitional formats differ in every namespace."""
    return next((text for key, text in node.items() if key.rpartition("}")[2] == name), default)


def find(node: _Element, path: str) -> _Element | None:
    return node.find("{*}" + path.replace("/", "/{*}"))


def setting(node: _Element, path: str) -> str | None:
    """The `val` of the element at `path`: empty if it has none, and None if there is no such element."""
    return None if (found := find(node, path)) is None else attribute(found, "val")
