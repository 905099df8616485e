"""The rows of a data set that `datasets` can find, streamed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.data.formats import format_of, read_rows
from xihe.data.reader import RecordT, Skipped, logged, parse_rows
from xihe.data.records import Row

ROWS_THAT_SHOW_THE_FIELDS = 1000  # in JSON, a row may leave out a field that it does not need
Position = dict[str, Any]  # in a stream: how many rows have passed, and the state that `datasets` gives for it


def _is_local(file: str) -> bool:
    return Path(file).is_file()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `datasets` has many kinds, and so have the libraries under it
        reason = " ".join(str(error).split())[:400]
        raise UserError(f"{name} cannot be read as a file, a folder or a hub data set: {reason}") from None


def _require_fields(fields: Sequence[str], path: Path, rows: Iterator[Row]) -> Iterator[Row]:
    first = list(islice(rows, ROWS_THAT_SHOW_THE_FIELDS)) if fields else []
    real = dict.fromkeys(key for row in first if isinstance(row.value, dict) for key in row.value)
    if real and (missing := set(fields) - {key.strip().lower() for key in real}):
        raise UserError(f"{path} has no field {min(missing)!r}. Its fields are: {', '.join(real)}")
    return chain(first, rows)


class Source:
    """Local files that Xihe reads itself, or else a stream, which can be taken up again where it broke."""

    def __init__(self, name: str, config: str | None, split: str) -> None:
        self.name, self.files = name, list[Path]()
        self.version: str | None = None  # of a stream: it changes with the data set's files
        if Path(name).is_file():
            if config or split != "train":
                raise UserError(
                    f"{name} is one file, which has no other splits or subsets. Leave out --split and --config_name"
                )
            self.files = [Path(name)]
        elif not Path(name).exists() and (name.startswith((".", "/", "~")) or format_of(Path(name))):
            raise UserError(f"{name}: no such file or folder (looked from {Path.cwd()})")
        else:
            with _explained(name):
                self._open(config, split)

    def _open(self, config: str | None, split: str) -> None:
        import datasets

        builder = datasets.load_dataset_builder(self.name, config)
        splits = builder.config.data_files or {}
        if split not in splits:
            raise UserError(f"{self.name} has no split {split!r}. Choose with --split: {', '.join(map(str, splits))}")
        if builder.name in ("json", "csv") and all(map(_is_local, splits[split])):
            # Its own readers guess types, and so turn 007 into 7, NA into nothing and 2020-01-01 into a timestamp.
            self.files = list(map(Path, splits[split]))
            return
        settings = {}
        if builder.name == "csv":
            columns = next(iter(builder.as_streaming_dataset(split)))
            as_typed = datasets.Features({column: datasets.Value("string") for column in columns})
            settings = {"features": as_typed, "keep_default_na": False}
        self._stream = datasets.load_dataset(self.name, config, split=split, streaming=True, **settings)
        self.version = fingerprint(splits[split], splits[split].origin_metadata, datasets.__version__)

    def _streamed(self, start: Position | None, passed: Callable[[Position], None]) -> Iterator[Row]:
        if start:
            self._stream.load_state_dict(start["state"])
        rows = iter(self._stream)
        for number in count(start["rows"] + 1 if start else 1):
            with _explained(self.name):
                if (row := next(rows, None)) is None:
                    return
            yield Row(f"row {number}", row)
            if number % ROWS_THAT_SHOW_THE_FIELDS == 0:  # no more are read ahead, so all have been dealt with
                passed({"rows": number, "state": self._stream.state_dict()})

    def records(
        self,
        fields: Sequence[str],
        parse: Callable[[Any], RecordT],
        skipped: Skipped | None,
        start: Position | None,
        passed: Callable[[Position], None],
    ) -> Iterator[RecordT]:
        """`fields` are the lower-case names that rows must have. Now and then, `passed` is given a later `start`."""
        parts = [(path, partial(read_rows, path, fields, logged(path))) for path in self.files]
        for path, read in parts or [(Path(self.name), partial(self._streamed, start, passed))]:
            yield from parse_rows(path, _require_fields(fields, path, read()), parse, skipped, logged(path))
