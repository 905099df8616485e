"""Command lines made from dataclasses: a field is a flag."""

import argparse
import math
import operator
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

from xihe.console import log
from xihe.errors import UserError

REQUIRED: Any = MISSING
_BOUNDS = {"at_least": operator.ge, "at_most": operator.le, "above": operator.gt, "below": operator.lt}
_PACKAGE_OF = {"bs4": "beautifulsoup4", "cv2": "opencv-python-headless", "docx": "python-docx", "PIL": "pillow"}


def option(default: Any, help: str, *, positional: bool = False, **bounds: float) -> Any:
    """Declare a flag. `bounds` are at_least, at_most, above and below; a positional flag's name may be left out."""
    return field(default=default, metadata={"help": help, "positional": positional, "bounds": bounds})


@dataclass(kw_only=True)
class Flags:
    """The base of every script's options. Values are checked whether they come from a shell or from Python."""

    @staticmethod
    def spell(name: str) -> str:
        """The flag for a field, as help and messages show it. The field's own spelling is always accepted."""
        return f"--{name}"

    def __post_init__(self) -> None:
        for flag in fields(self):
            value = getattr(self, flag.name)
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{self.spell(flag.name)} must be a finite number, not {value}")
            for bound, limit in flag.metadata["bounds"].items():
                if value is not None and not _BOUNDS[bound](value, limit):
                    raise UserError(f"{self.spell(flag.name)} must be {bound.replace('_', ' ')} {limit}, not {value}")


OptionsT = TypeVar("OptionsT", bound=Flags)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n--help lists the flags.")


def _add_flag(parser: _Parser, flag: Field[Any], kind: Any, spelling: str) -> None:
    if get_origin(kind) in (UnionType, Union):
        (kind,) = set(get_args(kind)) - {NoneType}
    text = flag.metadata["help"].replace("%", "%%")
    if flag.default not in (MISSING, None, ""):
        text += f" (default: {flag.default})"
    settings: dict[str, Any] = {"help": text, "default": argparse.SUPPRESS}
    if kind is bool:
        settings["action"] = argparse.BooleanOptionalAction
    elif get_origin(kind) is Literal:
        settings["choices"] = get_args(kind)
    elif get_origin(kind) is list:
        settings.update(nargs="+", action="extend", metavar="PATH")
    else:
        settings.update(type=kind, metavar={int: "N", float: "X", str: "TEXT"}.get(kind, "PATH"))
    parser.add_argument(*dict.fromkeys([spelling, f"--{flag.name}"]), **settings)
    if flag.metadata["positional"]:
        parser.add_argument(flag.name, nargs="*", **{key: settings[key] for key in ("action", "default", "metavar")})


def parse(options_type: type[OptionsT], argv: Sequence[str], description: str | None = None) -> OptionsT:
    parser = _Parser(
        description=description,
        usage="%(prog)s [flags]",
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    kinds = get_type_hints(options_type)
    for flag in fields(options_type):
        _add_flag(parser, flag, kinds[flag.name], options_type.spell(flag.name))
    given = vars(parser.parse_args(argv))
    for flag in fields(options_type):
        if flag.default is MISSING and not given.get(flag.name):
            parser.error(f"{options_type.spell(flag.name)} is required: {flag.metadata['help']}")
    return options_type(**given)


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
    try:
        main(parse(options_type, sys.argv[1:], sys.modules[main.__module__].__doc__))
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:  # heavy libraries are imported only where they are used
        module = str(error.name).partition(".")[0]
        package = _PACKAGE_OF.get(module, module)
        sys.exit(f"error: this needs {package}. Install it with: python -m pip install {_with_its_extra(package)}")
    except KeyboardInterrupt:
        log("Interrupted.")
        sys.exit(130)
