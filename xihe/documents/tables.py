"""One way to write a table's row, whatever file it came from."""

from collections.abc import Iterable

_LONGEST_CELL = 300  # a longer one is a page laid out with a table, and keeps its paragraphs


def table_row(cells: Iterable[str]) -> str:
    """Empty cells keep their place, so that values stay under their headings. A nested table keeps its rows."""
    texts = [cell.strip() if len(cell) > _LONGEST_CELL or " | " in cell else " ".join(cell.split()) for cell in cells]
    return " | ".join(texts).strip() if any(texts) else ""
