"""From each path that the user named to its task. What a file holds says which."""

from dataclasses import replace
from pathlib import Path

from xihe.base.errors import UserError
from xihe.data.cache import TokenFile
from xihe.data.formats import find_layout
from xihe.data.prompts import PROMPT_LAYOUTS
from xihe.data.sources import find_sources
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import load_data
from xihe.evaluation.answers import Answers
from xihe.evaluation.choices import CHOICE_LAYOUTS, Choices
from xihe.evaluation.options import EvalOptions
from xihe.evaluation.records import Preferences, Records
from xihe.evaluation.task import Entry, Task
from xihe.objectives.dpo import PAIR_LENGTH


def _holds(path: Path) -> str:
    columns, keys = find_layout(path, [*CHOICE_LAYOUTS, *PROMPT_LAYOUTS])
    if columns in CHOICE_LAYOUTS:
        return "multiple choice"
    if keys & {"choices", "options"}:
        layouts = " or ".join(", ".join(layout) for layout in CHOICE_LAYOUTS)
        raise UserError(f"{path}: options in a list are not read. Multiple choice needs the columns {layouts}")
    # Any further key might be a misspelt answer, which the reader of chats will point out.
    return "prompts" if columns and keys <= {*columns, "id", "idx", "system"} else "documents, chats or pairs"


def _task(entry: Entry) -> Task:
    kinds = {_holds(path): path for path in entry.files}
    if len(kinds) > 1:
        found = "; ".join(f"{path} holds {kind}" for kind, path in kinds.items())
        raise UserError(f"{entry.path} mixes kinds of data: {found}. Name each on its own")
    if "multiple choice" in kinds:
        return Choices(entry)
    if "prompts" in kinds:
        return Answers(entry)
    options = entry.options
    of_pairs = TokenFile(entry.files[0], entry.tokenizer, options.skip_bad_rows).kind == "pair"
    if of_pairs:  # one default length whatever the role, so that scores before and after DPO are of the same pairs
        entry = replace(entry, max_seq_len=options.max_seq_len or PAIR_LENGTH)
    data = load_data([str(entry.path)], entry.tokenizer, entry.max_seq_len, skip_bad_rows=options.skip_bad_rows)
    return Preferences(entry, data) if data.kind == "pair" else Records(entry, data)


def read_tasks(options: EvalOptions, tokenizer: Tokenizer, trained_length: int) -> list[Task]:
    def entries(typed: list[str] | None) -> list[Entry]:
        sources = find_sources(typed) if typed else []
        return [Entry(*source, tokenizer, options.max_seq_len or trained_length, options) for source in sources]

    return [*(_task(entry) for entry in entries(options.data_path)), *map(Answers, entries(options.prompts))]
