"""Progress and logs. They go to stderr, from the first process only; stdout is for results."""

import os
import re
import sys
from typing import Any


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def log(message: str) -> None:
    if is_main_process():
        wipe_bar = "\r\033[K" if sys.stderr.isatty() else ""
        print(wipe_bar + message, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Data or a model's output, made safe to show: on a terminal, control characters would be commands."""
    if not sys.stdout.isatty():
        return text
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def progress_bar(**settings: Any) -> Any:
    """A tqdm bar that shows on a terminal and stays out of log files."""
    from tqdm import tqdm  # here, so that the record reader needs the standard library alone

    return tqdm(disable=not (is_main_process() and sys.stderr.isatty()), dynamic_ncols=True, leave=False, **settings)
