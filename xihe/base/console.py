"""Progress and logs. They go to stderr, from the first process only; stdout is for results."""

import os
import re
import shlex
import sys
from contextlib import suppress
from typing import Any

command_flags: set[str] = set()  # of the command that was typed; empty when Xihe is called from Python


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def log(message: str) -> None:
    if is_main_process():
        wipe_bar = "\r\033[K" if sys.stderr.isatty() else ""
        with suppress(OSError):  # a log file on a full disk must not stop the work
            print(wipe_bar + message, file=sys.stderr, flush=True)


def advice(text: str) -> str:
    """`text`, unless it names a flag that the typed command lacks, as quickstart.py lacks most of its stages'."""
    named = {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--([\w-]+)", text)}
    return text if not command_flags or named <= command_flags else ""


def quoted(word: object) -> str:
    """One argument of a printed command, as this system's shell reads it. cmd.exe knows only double quotes."""
    text = str(word)
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.fullmatch(r"[\w.:/\\-]+", text):
        return text
    text = re.sub(r'(\\+)(?="|$)', r"\1\1", text)  # or they would escape the quote after them
    return '"' + text.replace('"', '""') + '"'


def printable(text: str) -> str:
    """Data or a model's output, made safe to show: on a terminal, control characters would be commands."""
    if not sys.stdout.isatty():
        return text
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def progress_bar(**settings: Any) -> Any:
    """A tqdm bar that shows on a terminal and stays out of log files."""
    from tqdm import tqdm  # here, so that the record reader needs the standard library alone

    return tqdm(disable=not (is_main_process() and sys.stderr.isatty()), dynamic_ncols=True, leave=False, **settings)
