"""The comparison as one HTML page that needs no other file, no network and no script."""

from datetime import timedelta
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from xihe import __version__
from xihe.base.errors import UserError
from xihe.base.files import write_text
from xihe.evaluation.comparison import Comparison
from xihe.evaluation.curves import loss_plot
from xihe.evaluation.table import blocks, counted
from xihe.evaluation.task import Scores
from xihe.store.artifact import record_of
from xihe.store.runs import SampleLog, read_record

OPENING = "<!doctype html>\n<!-- Xihe evaluation report -->\n"
OPEN_ROWS = 20  # of a file's answers; the rest are folded
FOLD_ROWS = 100


class Row(NamedTuple):
    """One prompt, with each model's answer."""

    number: int  # its place in the report, from 1
    answers: tuple[Scores, ...]
    has_failure: bool


class Answers(NamedTuple):
    data_name: str
    rows: list[Row]
    failures: list[dict[int, int | None]]  # for each model, see _next_failures
    confusions: list[list[Scores]]


def check_report_path(path: Path) -> None:
    """An earlier report can be made again, and may be replaced. Nothing else is."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(OPENING)) in (OPENING.encode(), b""):
                return
    if path.exists():
        raise UserError(f"{path} exists, and is not a Xihe report. Give --report a new file name, such as report.html")


def costs(run_dir: Path) -> str:
    """Only numbers and the device: the record's command and file names would give away paths."""
    if not (run := read_record(run_dir)):
        return ""
    parts = [counted(run["parameters"], "trained parameter"), counted(run["tokens"], "token")]
    parts.append(f"{timedelta(seconds=round(run['wall_seconds']))} on {run['device']} in {run['precision']}")
    parts += [f"peak {run['peak_memory_bytes'] / 1e9:.1f} GB"] if run["peak_memory_bytes"] else []
    return ", ".join(parts + ([] if run["status"] == "finished" else [run["status"]]))


def _samples(run_dir: Path) -> list[Scores]:
    """What a model that learned from its own answers said at its start and at its end, on held-out questions if any."""
    rows = SampleLog(run_dir).read()
    rows = [row for row in rows if row["split"] == "validation"] or rows
    return [row for row in rows if row["step"] in (rows[0]["step"], rows[-1]["step"])]


def _worst_first(answers: tuple[Scores, ...]) -> tuple[bool, list[tuple[bool, float]]]:
    """Rows with a failure, then by the last model, which is usually the tuned one, then by those before it."""
    ranks = [
        (not answer["failures"], answer.get("f1", 1.0) if answer.get("right") is None else answer["right"])
        for answer in reversed(answers)
    ]
    return all(passed for passed, _ in ranks), ranks


def _next_failures(rows: list[Row], column: int) -> dict[int, int | None]:
    """From the number of each row that one model failed, to that of the next."""
    numbers = [row.number for row in rows if row.answers[column]["failures"]]
    return dict(zip_longest(numbers, numbers[1:]))


def _answers(data_name: str, results: list[Scores]) -> Answers:
    ordered = sorted(zip(*(scores["answers"] for scores in results), strict=True), key=_worst_first)
    rows = [Row(number, row, any(one["failures"] for one in row)) for number, row in enumerate(ordered, 1)]
    failures = [_next_failures(rows, column) for column in range(len(results))]
    return Answers(data_name, rows, failures, [scores.get("confusions", []) for scores in results])


def write_report(path: Path, comparison: Comparison) -> None:
    import jinja2

    columns, names = comparison.columns, comparison.model_names()
    records = [record_of(column.saved.run_dir) for column in columns]
    answers = {
        number: _answers(data_name, [column.scores[number] for column in columns])
        for number, data_name in enumerate(comparison.data_names())
        if "answers" in columns[0].scores[number]
    }
    # Prompts, answers and file names are anyone's text, so every value is escaped.
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters |= {"counted": counted, "grouped": "{:,}".format}
    page = templates.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")).render(
        title=", ".join(dict.fromkeys(column.saved.name for column in columns)),
        version=__version__,
        names=names,
        table=blocks(comparison),
        runs=[(name, loss_plot(record), costs(record)) for name, record in zip(names, records, strict=True)],
        samples=[(name, rows) for name, record in zip(names, records, strict=True) if (rows := _samples(record))],
        loads=[(name, column.expert_load) for name, column in zip(names, columns, strict=True) if column.expert_load],
        answers=answers,
        open_rows=OPEN_ROWS,
        fold_rows=FOLD_ROWS,
        decoding=comparison.decoding(),
    )
    check_report_path(path)  # again: scoring takes a while
    write_text(path, OPENING + page)
