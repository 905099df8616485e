"""The comparison as one HTML page that needs no other file, no network and no script."""

from pathlib import Path

import xihe
from xihe.errors import UserError
from xihe.evaluation.comparison import Comparison
from xihe.evaluation.curves import costs, curves
from xihe.evaluation.models import model_name
from xihe.evaluation.table import blocks
from xihe.files import write_text
from xihe.result import record_of

OPENING = "<!doctype html>\n<!-- Xihe evaluation report -->\n"


def check_report_path(path: Path) -> None:
    """An earlier report can be made again, and may be replaced. Nothing else is."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(OPENING)) in (OPENING.encode(), b""):
                return
    if path.exists():
        raise UserError(f"{path} exists, and is not a Xihe report. Give --report a new file name, such as report.html")


def write_report(path: Path, comparison: Comparison) -> None:
    import jinja2

    columns, names = comparison.columns, comparison.model_names()
    records = [record_of(column.saved.run_dir) for column in columns]
    answers = [
        (data_name, list(zip(*(column.scores[number]["answers"] for column in columns), strict=True)))
        for number, data_name in enumerate(comparison.data_names())
        if "answers" in columns[0].scores[number]
    ]
    # Prompts, answers and file names are anyone's text, so every value is escaped.
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = templates.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")).render(
        title=", ".join(dict.fromkeys(model_name(column.saved) for column in columns)),
        version=xihe.__version__,
        names=names,
        table=blocks(comparison),
        runs=[(name, curves(record), costs(record)) for name, record in zip(names, records, strict=True)],
        loads=[(name, column.expert_load) for name, column in zip(names, columns, strict=True) if column.expert_load],
        answers=answers,
        decoding=comparison.decoding(),
    )
    check_report_path(path)  # again: scoring takes a while
    write_text(path, OPENING + page)
