"""Options as dataclasses: a field is a flag on the command line, and a keyword in Python."""

import argparse
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from numbers import Real
from os import PathLike
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

from xihe.base.errors import UserError

REQUIRED: Any = MISSING
_BOUNDS = {"at_least": operator.ge, "at_most": operator.le, "above": operator.gt, "below": operator.lt}


def option(default: Any, help: str, *, positional: bool = False, alias: str = "", **bounds: float) -> Any:
    """Declare a flag. `bounds` are at_least, at_most, above and below; a positional flag's name may be left out."""
    return field(default=default, metadata={"help": help, "positional": positional, "alias": alias, "bounds": bounds})


def option_by_origin(from_scratch: Any, pretrained: Any, help: str, **bounds: float) -> Any:
    """A flag whose default depends on whether the weights descend from pretrain.py or from an imported model."""
    help += f" (default: {from_scratch}; {pretrained} for an imported model)"
    declared = option(None, help, **bounds)  # type: ignore[arg-type]
    return field(default=None, metadata={**declared.metadata, "by_origin": (from_scratch, pretrained)})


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

    def tunes_allocator(self) -> bool:
        """Whether the command line should call keep_freed_memory first. It pays where a CPU trains."""
        return False


OptionsT = TypeVar("OptionsT", bound=Flags)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n--help lists the flags.")


def _kinds(options_type: type[Flags]) -> dict[str, Any]:
    """Each flag's type, without its `| None`, under its name and under its alias."""
    hints, kinds = get_type_hints(options_type), {}
    for flag in fields(options_type):
        if get_origin(kind := hints[flag.name]) in (UnionType, Union):
            (kind,) = set(get_args(kind)) - {NoneType}
        kinds[flag.name] = kinds[flag.metadata["alias"] or flag.name] = kind
    return kinds


def _help(flag: Field[Any]) -> str:
    return flag.metadata["help"] + ("" if flag.default in (MISSING, None, "") else f" (default: {flag.default})")


def describe(options_type: type[Flags]) -> str:
    return "\n".join(f"{flag.name}: {_help(flag)}" for flag in fields(options_type))


def _add_flag(parser: _Parser, flag: Field[Any], kind: Any, options_type: type[Flags]) -> None:
    text, alias, spell = _help(flag).replace("%", "%%"), flag.metadata["alias"], options_type.spell
    settings: dict[str, Any] = {"default": argparse.SUPPRESS}
    if kind is bool:
        settings["action"] = argparse.BooleanOptionalAction
    elif get_origin(kind) is Literal:
        settings["choices"] = get_args(kind)
    elif get_origin(kind) is list:
        settings.update(nargs="+", action="extend", metavar="PATH")
    else:
        settings.update(type=kind, metavar={int: "N", float: "X", str: "TEXT"}.get(kind, "PATH"))
    helps = {flag.name: f"{text}; also {spell(alias)}", alias: argparse.SUPPRESS} if alias else {flag.name: text}
    for name, help in helps.items():
        parser.add_argument(*dict.fromkeys([spell(name), f"--{name}"]), help=help, **settings)
    if flag.metadata["positional"]:
        parser.add_argument(flag.name, nargs="*", **{key: settings[key] for key in ("action", "default", "metavar")})


def parse(options_type: type[OptionsT], argv: Sequence[str], description: str | None = None) -> OptionsT:
    parser = _Parser(
        description=description,
        usage="%(prog)s [flags]",
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    kinds, spell = _kinds(options_type), options_type.spell
    for flag in fields(options_type):
        _add_flag(parser, flag, kinds[flag.name], options_type)
    given = vars(parser.parse_args(argv))
    for flag in fields(options_type):
        if (alias := flag.metadata["alias"]) in given:
            value = given.pop(alias)
            if given.setdefault(flag.name, value) != value:
                parser.error(f"{spell(alias)} is another name for {spell(flag.name)}. Give one of them")
        if flag.default is MISSING and not given.get(flag.name):
            parser.error(f"{spell(flag.name)} is required: {flag.metadata['help']}")
    return options_type(**given)


def from_keywords(options_type: type[OptionsT], keywords: Mapping[str, object]) -> OptionsT:
    """Python's keywords go through the command line's parser, so both get the same checks. None means the default."""
    kinds, argv = _kinds(options_type), []
    for name, value in keywords.items():
        if name not in kinds:
            raise UserError(f"there is no option {name}. Choose among: {', '.join(sorted(kinds))}")
        if value is None:
            continue
        if kinds[name] is bool and isinstance(value, bool):
            argv.append(f"--{name}" if value else f"--no-{name}")
            continue
        values = value if get_origin(kinds[name]) is list and isinstance(value, list | tuple) else [value]
        if kinds[name] is bool or not all(isinstance(one, str | Real | PathLike) for one in values):
            wanted = "True or False" if kinds[name] is bool else "a value as typed after its flag, such as 8 or 'a,b'"
            raise UserError(f"{name} takes {wanted}, not {value!r:.60}")
        argv += [f"--{name}={one}" for one in values]
    return parse(options_type, argv)
