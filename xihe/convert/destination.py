"""Where an export goes: its folder appears only when complete, and overwrites nothing."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.files import atomic_folder
from xihe.convert.card import CARD_MARK
from xihe.store.artifact import new_replaced_folder


def _holds_an_export(folder: Path, save_dir: Path) -> bool:
    """False if `folder` is free. Anything else in the way is refused."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return False
    card = folder / "README.md"
    if not (card.is_file() and CARD_MARK.encode() in card.read_bytes()):
        raise UserError(f"{folder} holds something other than an export. Name a new or empty folder")
    if save_dir.resolve().is_relative_to(folder):
        raise UserError(f"{folder} holds the --save_dir. Name a new or empty folder")
    return True


@contextmanager
def export_draft(folder: Path, save_dir: Path) -> Iterator[Path]:
    """A folder to fill and check. Only if that succeeds does it become `folder`, and an earlier export move aside."""
    folder = folder.resolve()
    replacing = _holds_an_export(folder, save_dir)
    with atomic_folder(folder) as draft:
        yield draft
        if replacing:
            log(f"Moved the earlier export to {shutil.move(folder, new_replaced_folder(save_dir))}")
