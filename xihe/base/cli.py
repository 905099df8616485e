"""What only the command line may do: exit, and change settings of the whole process."""

import ctypes
import os
import platform
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from xihe.base.clock import start_command
from xihe.base.console import command_flags, log
from xihe.base.errors import UserError
from xihe.base.flags import OptionsT, parse
from xihe.base.interrupts import Interrupted

_PACKAGE_OF = {"bs4": "beautifulsoup4", "cv2": "opencv-python-headless", "PIL": "pillow"}


def keep_freed_memory() -> None:
    """Each update frees its arrays and the next asks for the same again. Tell glibc to keep that memory meanwhile.

    Otherwise it goes back to the system, and returns as fresh pages, each to be faulted in and zeroed. Part of this
    takes effect only if torch has not yet made a tensor.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # bf16 kernels: 0.6 MB for each shape
        os.environ.setdefault(name, "128")
    if platform.libc_ver()[0] == "glibc":
        m_mxfast, m_trim_threshold, m_mmap_max = 1, -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(m_trim_threshold, 2**31 - 1)
        libc.mallopt(m_mmap_max, 0)  # take large arrays from the heap too
        libc.mallopt(m_mxfast, 0)  # small free blocks merge with their neighbours, and do not divide the heap
        if Path("/sys/kernel/mm/transparent_hugepage").exists():  # without them, torch would warn
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # large arrays get huge pages


def _use_utf8() -> None:
    if sys.getfilesystemencoding() == "ascii":  # the C locale: arguments and paths were already misread
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    streams: list[tuple[Any, str]] = [(sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8"), (sys.stderr, "utf-8")]
    for stream, encoding in streams:
        if stream is not None:
            errors = "surrogateescape" if stream is sys.stdin else "backslashreplace"
            stream.reconfigure(encoding=None if stream.isatty() else encoding, errors=errors)


def _with_its_extra(package: str) -> str:
    """All that the same feature needs, so that the user is not told of one library after another."""
    from importlib import metadata

    extras: dict[str, list[str]] = {}
    with suppress(metadata.PackageNotFoundError):  # a clone that was never installed
        for requirement in metadata.requires("xihe") or []:
            if found := re.match(r"([\w.-]+).*extra == .(\w+)", requirement):
                extras.setdefault(found[2], []).append(found[1])
    features = [names for extra, names in extras.items() if package in names and extra != "test"]
    return min(map(" ".join, features), key=len, default=package)


def run(main: Callable[[OptionsT], object], options_type: type[OptionsT]) -> None:
    """Run a script's `main` on the command line's flags, and turn a user's mistake into a short message."""
    _use_utf8()
    start_command(seconds_ago=time.process_time())  # the imports kept one core busy
    command_flags.update(flag.name for flag in fields(options_type))
    try:
        options = parse(options_type, sys.argv[1:], sys.modules[main.__module__].__doc__)
        if options.tunes_allocator():
            keep_freed_memory()
        main(options)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:  # heavy libraries are imported only where they are used
        module = str(error.name).partition(".")[0]
        package = _PACKAGE_OF.get(module, module)
        sys.exit(f"error: this needs {package}. Install it with: python -m pip install {_with_its_extra(package)}")
    except Interrupted as stop:
        log(f"Interrupted. {stop}")
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        log("Interrupted.")
        sys.exit(128 + signal.SIGINT)
    finally:
        command_flags.clear()
