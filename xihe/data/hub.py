"""The rows of a data set that `datasets` can find, streamed."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from xihe.base.errors import UserError
from xihe.data.formats import format_of, read_rows
from xihe.data.reader import RecordT, Skipped, logged, parse_rows
from xihe.data.records import Row

ROWS_THAT_SHOW_THE_FIELDS = 1000  # in JSON, a row may leave out a field that it does not need


def _is_local(file: str) -> bool:
    return Path(file).is_file()


def _local_rows(path: Path, fields: Sequence[str]) -> Iterator[Row]:
    return read_rows(path, fields, logged(path))


def _streamed(name: str, config: str | None, split: str, fields: Sequence[str]) -> Iterator[tuple[Path, Iterator[Row]]]:
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, config)
        splits = builder.config.data_files or {}
        if split not in splits:
            raise UserError(f"{name} has no split {split!r}. Choose with --split: {', '.join(map(str, splits))}")
        if builder.name in ("json", "csv") and all(map(_is_local, splits[split])):
            # Its own readers guess types, and so turn 007 into 7, NA into nothing and 2020-01-01 into a timestamp.
            yield from ((Path(file), _local_rows(Path(file), fields)) for file in splits[split])
            return
        settings = {}
        if builder.name == "csv":
            columns = next(iter(builder.as_streaming_dataset(split)))
            as_typed = datasets.Features({column: datasets.Value("string") for column in columns})
            settings = {"features": as_typed, "keep_default_na": False}
        rows = datasets.load_dataset(name, config, split=split, streaming=True, **settings)
        yield Path(name), _guarded(name, (Row(f"row {number}", row) for number, row in enumerate(rows, 1)))
    except UserError:
        raise
    except Exception as error:  # it has many kinds, and so have the libraries under it
        raise _failure(name, error) from None


def _failure(name: str, error: Exception) -> UserError:
    return UserError(
        f"{name} cannot be read as a file, a folder or a hub data set: {' '.join(str(error).split())[:400]}"
    )


def _guarded(name: str, rows: Iterator[Row]) -> Iterator[Row]:
    try:
        yield from rows
    except Exception as error:
        raise _failure(name, error) from None


def _require_fields(fields: Sequence[str], path: Path, rows: Iterator[Row]) -> Iterator[Row]:
    first = list(islice(rows, ROWS_THAT_SHOW_THE_FIELDS)) if fields else []
    real = dict.fromkeys(key for row in first if isinstance(row.value, dict) for key in row.value)
    if real and (missing := set(fields) - {key.strip().lower() for key in real}):
        raise UserError(f"{path} has no field {min(missing)!r}. Its fields are: {', '.join(real)}")
    return chain(first, rows)


def dataset_records(
    name: str,
    config: str | None,
    split: str,
    fields: Sequence[str],
    parse: Callable[[Any], RecordT],
    skipped: Skipped | None,
) -> Iterator[RecordT]:
    """`fields` are the lower-case names that the rows must have."""
    if Path(name).is_file() and (config or split != "train"):
        raise UserError(
            f"{name} is one file, which has no other splits or subsets. Leave out --split and --config_name"
        )
    if not Path(name).exists() and (name.startswith((".", "/", "~")) or format_of(Path(name))):
        raise UserError(f"{name}: no such file or folder (looked from {Path.cwd()})")
    parts = (
        [(Path(name), _local_rows(Path(name), fields))]
        if Path(name).is_file()
        else _streamed(name, config, split, fields)
    )
    for path, rows in parts:
        yield from parse_rows(path, _require_fields(fields, path, rows), parse, skipped, logged(path))
