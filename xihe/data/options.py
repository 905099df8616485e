"""The flags of every command that reads a data set."""

from dataclasses import dataclass

from xihe.cli import REQUIRED, Flags, option


@dataclass(kw_only=True)
class DataOptions(Flags):
    data_path: list[str] = option(REQUIRED, "data files or folders, spaced or with commas", positional=True)
    skip_bad_rows: bool = option(False, "skip and count unreadable rows instead of stopping")
