"""The flags of every script that reads documents."""

from dataclasses import dataclass
from typing import Literal

from xihe.base.errors import UserError
from xihe.base.flags import Flags, option


@dataclass(kw_only=True)
class DocumentOptions(Flags):
    chunk_size: int = option(512, "most characters (not tokens) in a chunk", at_least=2)
    min_len: int = option(20, "characters: a shorter tail joins other text, a shorter file is dropped", at_least=0)
    ocr_engine: Literal["rapidocr", "easyocr"] = option("rapidocr", "reads images, and scanned or garbled pages")
    keep_near_duplicates: bool = option(False, "remove exact duplicates only")
    read_workers: int | None = option(None, "files read at once (default: one a core, up to 8)", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chunk_size < 2 * self.min_len:  # or a text just over one chunk could not be cut in two
            raise UserError(f"--chunk_size {self.chunk_size} must be at least twice --min_len {self.min_len}")
