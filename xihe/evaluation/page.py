"""The comparison as one HTML page that needs no other file, no network and no script."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from xihe import __version__
from xihe.base.errors import UserError
from xihe.base.files import write_text
from xihe.evaluation.comparison import Comparison
from xihe.evaluation.table import blocks
from xihe.store.artifact import record_of
from xihe.store.runs import read_metrics, read_record, with_initial_loss

OPENING = "<!doctype html>\n<!-- Xihe evaluation report -->\n"
MAX_POINTS = 300  # of a loss curve


def check_report_path(path: Path) -> None:
    """An earlier report can be made again, and may be replaced. Nothing else is."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(OPENING)) in (OPENING.encode(), b""):
                return
    if path.exists():
        raise UserError(f"{path} exists, and is not a Xihe report. Give --report a new file name, such as report.html")


def curves(run_dir: Path) -> dict[str, Any] | None:
    """Points and ticks in percent of the plot, from its top left. None for weights that have no record."""
    rows = read_metrics(run_dir)
    if not rows:
        return None
    rows = with_initial_loss(rows, read_record(run_dir).get("initial_val_loss"))
    from matplotlib.ticker import MaxNLocator  # slow to import

    series = {key: [(row["step"], row[key]) for row in rows if key in row] for key in ("loss", "val_loss")}
    series = {key: points[::-1][:: len(points) // MAX_POINTS + 1][::-1] for key, points in series.items()}
    values, last = [value for points in series.values() for _, value in points], rows[-1]["step"]
    ticks = MaxNLocator(4).tick_values(min(values) - 1e-3, max(values) + 1e-3)

    def height(value: float) -> float:
        return round(100 * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 2)

    drawn = {key: [(round(100 * x / last, 2), height(y)) for x, y in points] for key, points in series.items()}
    return drawn | {"ticks": [(f"{tick:.4g}", height(tick)) for tick in ticks], "steps": last}


def costs(run_dir: Path) -> str:
    """Only numbers and the device: the record's command and file names would give away paths."""
    if not (run := read_record(run_dir)):
        return ""
    parts = [f"{run['parameters']:,} trained parameters", f"{run['tokens']:,} tokens"]
    parts.append(f"{timedelta(seconds=round(run['wall_seconds']))} on {run['device']} in {run['precision']}")
    parts += [f"peak {run['peak_memory_bytes'] / 1e9:.1f} GB"] if run["peak_memory_bytes"] else []
    return ", ".join(parts + ([] if run["status"] == "finished" else [run["status"]]))


def _worst_first(row: tuple[dict[str, Any], ...]) -> list[float]:
    """By the last model, which is usually the tuned one, then by those before it. Unscored rows keep their order."""
    return [answer.get("f1", 1.0) if answer.get("right") is None else answer["right"] for answer in reversed(row)]


def write_report(path: Path, comparison: Comparison) -> None:
    import jinja2

    columns, names = comparison.columns, comparison.model_names()
    records = [record_of(column.saved.run_dir) for column in columns]
    answers = []
    for number, data_name in enumerate(comparison.data_names()):
        if "answers" in (results := [column.scores[number] for column in columns])[0]:
            rows = sorted(zip(*(scores["answers"] for scores in results), strict=True), key=_worst_first)
            answers.append((data_name, rows, [scores.get("confusions", []) for scores in results]))
    # Prompts, answers and file names are anyone's text, so every value is escaped.
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = templates.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")).render(
        title=", ".join(dict.fromkeys(column.saved.name for column in columns)),
        version=__version__,
        names=names,
        table=blocks(comparison),
        runs=[(name, curves(record), costs(record)) for name, record in zip(names, records, strict=True)],
        loads=[(name, column.expert_load) for name, column in zip(names, columns, strict=True) if column.expert_load],
        answers=answers,
        decoding=comparison.decoding(),
    )
    check_report_path(path)  # again: scoring takes a while
    write_text(path, OPENING + page)
