"""See what training would make of your data: rows, tokens, lengths, truncation, duplicates and targets."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from xihe.base.cli import run
from xihe.base.console import log, printable
from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.data.batch import Sample
from xihe.data.options import DataOptions
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import Dataset, Pairs, load_data
from xihe.store.checkpoint import Checkpoint, model_names
from xihe.store.find import ModelOptions, find_model


@dataclass(kw_only=True)
class Options(ModelOptions, DataOptions):
    model_name: str | None = option(None, "use the tokenizer and chat template of this model in --save_dir")
    max_seq_len: int = option(512, "tokens per sample; dpo.py's default is 1024", at_least=1, at_most=32768)
    tokenizer_path: Path | None = option(None, "a tokenizer.json or its folder (default: built in)")
    show: int = option(0, "print the first N samples, with their targets in green or between ⟦ and ⟧", at_least=0)
    json: bool = option(False, "print one JSON object")


def statistics(data: Dataset | Pairs) -> dict[str, Any]:
    lengths = np.concatenate(
        [file.records["length"] for file in (data.chosen if isinstance(data, Pairs) else data).files]
    )
    marks = np.percentile(lengths, [0, 50, 90, 99, 100], method="nearest").tolist()
    return data.summary() | {
        "duplicates": len(data) - len(np.unique(data.samples["digest"])),
        "row_lengths": dict(zip(("min", "median", "p90", "p99", "max"), marks, strict=True)),
    }


def print_report(facts: dict[str, Any], max_seq_len: int) -> None:
    notes = {
        "rows": f"in {len(facts['files'])} file(s)",
        "samples": f"of at most {max_seq_len} tokens" + ("; long documents are split" * (facts["kind"] == "text")),
        "tokens": "read by the model in one epoch",
        "supervised_tokens": f"are targets ({facts['supervised_tokens'] / facts['tokens']:.0%})",
        "truncated": "chats lose their end to --max_seq_len",
        "dropped": "rows have no target: empty text, or no answer within --max_seq_len",
        "skipped": "rows could not be read",
        "duplicates": "samples repeat an earlier one",
    }
    if facts["kind"] == "pair":
        notes["dropped"] = f"pairs: {facts['too_long']:,} longer than --max_seq_len, {facts['identical']:,} identical"
    print(f"{'kind':<18}{facts['kind']:>12}")
    for key, note in notes.items():
        print(f"{key.replace('_', ' '):<18}{facts[key]:>12,}  {note}")
    print("tokens per row:", ", ".join(f"{name} {value:,}" for name, value in facts["row_lengths"].items()))


def print_sample(sample: Sample, tokenizer: Tokenizer, file: TextIO) -> None:
    on, off = ("\033[1;32m", "\033[0m") if file.isatty() and not os.environ.get("NO_COLOR") else ("⟦", "⟧")
    tokens, is_target = sample
    text, inside = "", False
    for piece, target in zip(tokenizer.stream(tokens.tolist(), show_control=True), is_target, strict=True):
        text += ("" if target == inside else on if target else off) + printable(piece)
        inside = target
    print(text + (off if inside else ""), file=file)


def choose_tokenizer(options: Options) -> Tokenizer:
    if options.model_name and options.tokenizer_path:
        raise UserError("give --model_name or --tokenizer_path, not both")
    if options.model_name:
        return Checkpoint(options.save_dir, find_model(options.save_dir, options.model_name), "").tokenizer()
    if not options.tokenizer_path and (names := model_names(options.save_dir)):
        log(f"Counting with the built-in tokenizer. For a model's own, add --model_name {' or '.join(names)}")
    return Tokenizer.load(options.tokenizer_path)


def main(options: Options) -> dict[str, Any]:
    tokenizer = choose_tokenizer(options)
    options.check_fields(options.data_path)
    data = load_data(options.data_path, tokenizer, options.max_seq_len, None, options.skip_bad_rows, options.fields)
    facts = statistics(data)
    if options.json:
        print(json.dumps(facts))
    else:
        print_report(facts, options.max_seq_len)
    file = sys.stderr if options.json else sys.stdout
    sides = {" chosen": data.chosen, " rejected": data.rejected} if isinstance(data, Pairs) else {"": data}
    for index in range(min(options.show, len(data))):
        for name, side in sides.items():
            print(
                f"\n--- sample {index + 1}{name}{' (truncated)' * side.samples['truncated'][index].item()} ---",
                file=file,
            )
            print_sample(side[index], tokenizer, file)
    return facts


if __name__ == "__main__":
    run(main, Options)
