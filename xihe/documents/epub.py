"""EPUB: web pages in a zip archive, read in the order of the book's spine."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from xihe.data.marks import report
from xihe.documents.archive import Archive
from xihe.documents.limits import Unreadable
from xihe.documents.webpage import page_text


def read_epub(path: Path, note: Callable[[str], None]) -> Iterator[str]:
    left_out: Counter[str] = Counter()
    with Archive(path) as book:
        package_name = book.xml("META-INF/container.xml").find(".//{*}rootfile").get("full-path")
        package = book.xml(package_name)
        items = {item.get("id"): item for item in package.iterfind("{*}manifest/{*}item")}
        encrypted = _encrypted_parts(book)  # a free book may list its fonts there
        for entry in package.iterfind("{*}spine/{*}itemref"):
            item = items[entry.get("idref")]
            name = book.linked(package_name, item.get("href"))
            if name in encrypted:
                raise Unreadable("it is encrypted (DRM)")
            if name not in book:
                note(f"{name} is missing from the book")
            elif item.get("media-type", "").startswith("image/"):
                left_out["page(s) that are pictures"] += 1
            else:
                with book.open(name) as page:
                    yield from page_text(page, partial(_linked_bytes, book, name), left_out)
                yield "\n"
    report(left_out, note)


def _encrypted_parts(book: Archive) -> set[str]:
    if (name := "META-INF/encryption.xml") not in book:
        return set()
    return {book.linked("", reference.get("URI")) for reference in book.xml(name).iter("{*}CipherReference")}


def _linked_bytes(book: Archive, page: str, href: str) -> bytes:
    return book.read(name) if (name := book.linked(page, href)) in book else b""
