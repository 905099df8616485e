"""Drop chats with refusal templates, another assistant's identity or short answers, and count each reason."""

from dataclasses import dataclass
from pathlib import Path

from gpt_from_scratch.chats import read_chats, write_chats
from gpt_from_scratch.quality import QualityFlags, clean_chats
from xihe.base.cli import run
from xihe.base.errors import UserError
from xihe.base.flags import REQUIRED, option


@dataclass(kw_only=True)
class Options(QualityFlags):
    output_path: Path = option(REQUIRED, "the JSONL file to write", alias="output")
    max_docs: int | None = option(None, "read only the first N chats", at_least=1)


def main(options: Options) -> None:
    kept, dropped = clean_chats(read_chats(options, options.max_docs), options)
    for reason, count in dropped.items():
        print(f"dropped, {reason}: {count:,}")
    if not kept:
        raise UserError("every chat was dropped, so nothing was written. Change --phrases or --min-answer-chars")
    write_chats(options.output_path, kept)
    print(f"kept: {len(kept):,}")


if __name__ == "__main__":
    run(main, Options)
