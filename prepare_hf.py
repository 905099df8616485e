"""Turn a Hugging Face data set, or a local file, into JSONL for training, by naming its fields."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from xihe.base.cli import run
from xihe.base.console import log, progress_bar
from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.base.flags import REQUIRED, Flags, option
from xihe.data.download import downloading
from xihe.data.fields import field_names, field_value
from xihe.data.hub import Position, Source
from xihe.data.layouts import parse_record
from xihe.data.reader import Skipped
from xihe.data.records import Chat, Document, EmptyText, Record
from xihe.data.values import Tracked, named


@dataclass(kw_only=True)
class Options(Flags):
    data_path: str = option(REQUIRED, "a hub name, a folder, or a JSON, CSV, Excel or Parquet file", alias="dataset")
    config_name: str | None = option(None, "the subset, for a data set that has several")
    split: str = option("train", "the split; a single file has no other")
    question_fields: str = option("", "for chats and pairs: the fields of the question, with commas between them")
    answer_field: str = option("", "for chats: the field of the answer")
    chosen_field: str = option("", "for pairs: the field of the better answer")
    rejected_field: str = option("", "for pairs: the field of the worse answer")
    system_field: str = option("", "for chats and pairs: the field of a system turn")
    text_fields: str = option("", "for documents: the fields of the text, with commas between them")
    output_path: Path = option(Path("data/sft_hf.jsonl"), "JSONL file to write")
    max_samples: int | None = option(None, "stop after this many rows, without fetching the rest", at_least=1)
    skip_bad_rows: bool = option(False, "skip and count unreadable rows instead of stopping")
    restart: bool = option(False, "start over instead of going on with a stream that broke")

    def mapping(self) -> dict[str, tuple[str, ...]]:
        """From each key of a known layout to the fields that fill it. Empty: the rows are in a known layout."""
        flags = {"text": self.text_fields, "question": self.question_fields, "system": self.system_field}
        flags |= {"answer": self.answer_field, "chosen": self.chosen_field, "rejected": self.rejected_field}
        given = {key: field_names(names) for key, names in flags.items() if names}
        chats = [{"question", "answer"}, {"question", "chosen", "rejected"}, {"chosen", "rejected"}]
        if given and given.keys() != {"text"} and given.keys() - {"system"} not in chats:
            raise UserError(
                "give --text_fields; or --question_fields with --answer_field, or with --chosen_field and "
                "--rejected_field; or none of them, for rows in a layout that Xihe knows"
            )
        return given


def mapped(value: Any, mapping: dict[str, tuple[str, ...]]) -> Tracked:
    row = named(value)
    return row.nested({key: field_value(row, names) for key, names in mapping.items()}, "")


def as_row(record: Record) -> dict[str, Any]:
    if isinstance(record, Document):
        return {"text": record.text} | ({"source": record.source} if record.source else {})
    if isinstance(record, Chat):
        return record.as_row("conversations")
    return record.chosen.as_row("chosen") | record.rejected.as_row("rejected")


def main(options: Options) -> Path:
    mapping, path = options.mapping(), options.output_path
    if path.suffix.lower() != ".jsonl" or path.resolve() == Path(options.data_path).resolve():
        raise UserError(f"--output_path must name a .jsonl file other than the input, not {path}")
    source, limit = Source(options.data_path, options.config_name, options.split), options.max_samples
    origin = fingerprint(source.version, mapping)
    empty: int

    def parse(row: Any) -> Record | None:
        """Large sets all have a few empty rows, which are only counted."""
        nonlocal empty
        try:
            record = parse_record(mapped(row, mapping) if mapping else row)
            if not isinstance(record, Document) or record.text.strip():
                return record
        except EmptyText:
            pass
        empty += 1
        return None

    def keep(position: Position) -> None:
        download.keep(origin, {"position": position, "written": written, "empty": empty, "skipped": vars(skipped)})

    with downloading(path) as download:
        before = download.resume(origin, options.restart)
        written, empty, skipped = before.get("written", 0), before.get("empty", 0), Skipped(**before.get("skipped", {}))
        if limit and written > limit:
            raise UserError(f"{written:,} rows are fetched already. Give that --max_samples or more, or add --restart")
        if before:
            log(f"Going on after {written:,} rows")
        fields = [name for names in mapping.values() for name in names]
        counter = skipped if options.skip_bad_rows else None
        records = source.records(fields, parse, counter, before.get("position"), keep)
        wanted = islice(filter(None, records), limit and limit - written)
        for record in progress_bar(iterable=wanted, initial=written, total=limit, unit=" rows"):
            download.file.write(json.dumps(as_row(record), ensure_ascii=False).encode() + b"\n")
            written += 1
        skipped.report(Path(options.data_path))
        if not written:
            raise UserError(f"{options.data_path} gave no rows ({empty:,} empty, {skipped.count:,} bad)")
    print(f"Wrote {written:,} rows to {path}; left out {empty:,} with an empty text and {skipped.count:,} bad ones")
    return path


if __name__ == "__main__":
    run(main, Options)
