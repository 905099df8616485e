"""The comparison as a table, for the terminal and for the report: a block for each entry, a column for each model."""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from xihe.evaluation.comparison import Comparison
from xihe.evaluation.task import Scores, Task
from xihe.scoring.scorers import SCORERS, json_fields

_ROWS = {"text": "document", "chat": "chat", "pair": "pair", "choice": "question", "prompts": "prompt"}
_LOSS = {"chat": "answer loss", "pair": "chosen answer loss", "choice": "right option loss"}
_COUNTS = {"stop_rate": "finished answers", "failure_rate": "failed answers"}  # shares that are shown as "1 of 312"
# Each measure's format, and which end is the better, if either is.
_MEASURES: dict[str, tuple[str, Callable[..., float] | None]] = {
    **{
        name + suffix: ("percent", better)
        for name in (*SCORERS, "accuracy")
        for suffix, better in (("", max), ("_interval", None))
    },
    "accuracy_norm": ("percent", max),
    "margin": (".4f", max),
    "reward_accuracy": ("percent", max),
    "reward_margin": (".4f", max),
    "loss": (".4f", min),
    "perplexity": (",.2f", min),
    "bits_per_byte": (".4f", min),
    "stop_rate": ("count", max),
    "repetition_rate": ("percent", min),
    "failure_rate": ("count", min),
    "mean_length": (".1f", None),
}


class Cell(NamedTuple):
    text: str
    mark: str = ""  # best, warn or unknown
    has_failures: bool = False  # the report links to them


class Block(NamedTuple):
    name: str
    note: str
    lines: list[tuple[str, list[Cell]]]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _percent(share: float) -> str:
    """With more decimals where one would round "some" to none, or "nearly all" to all."""
    decimals = 1
    while 1e-9 < share < 1 - 1e-9 and round(100 * share, decimals) in (0, 100):
        decimals += 1
    return f"{share:.{decimals}%}"


def _note(task: Task, scores: Scores) -> str:
    counts, length = task.counts, task.entry.max_seq_len
    parts = [counted(counts["rows"], _ROWS[counts["kind"]])]
    parts += [f"pooled from {len(task.entry.files)} files"] * (len(task.entry.files) > 1)
    parts += [f"{counts[key]:,} {key}" for key in ("truncated", "dropped", "skipped") if counts[key]]
    parts += [f"{counted(counts['samples'], 'sample')} drawn at random"] * bool(task.entry.options.max_samples)
    if scores.get("scored", counts["samples"]) < counts["samples"]:
        parts.append(f"{scores['scored']:,} with a reference answer")
    parts += [f"{counted(scores['tokens'], 'token')} scored"] if "tokens" in scores else []
    parts += [f"chance {scores['chance']:.1%}"] if "chance" in scores else []
    return ", ".join([*parts, f"context of {counted(length, 'token')}"])


def _overlap(scores: Scores, rows: int) -> Cell:
    found, is_exact = scores["in_training_at_least"], scores["in_training"] is not None
    if found:
        return Cell(f"{found:,}{'' if is_exact else '+'} of {rows:,}", "warn")
    return Cell("0") if is_exact else Cell("unknown", "unknown")


def _interval(low: float, high: float) -> str:
    return f"{_percent(low).removesuffix('%')}-{_percent(high)}"


def _field_lines(results: list[Scores]) -> list[tuple[str, list[Cell]]]:
    """Of the fields that references have. --json also has those that a model made up."""
    wanted = {key for row in results[0].get("answers", []) for key in json_fields("", row.get("reference", ""))}
    fields = [scores.get("fields", {}) for scores in results]
    return [
        (f"field {_short(key)}", [Cell(f"{_percent(one[key]['accuracy'])} of {one[key]['rows']:,}") for one in fields])
        for key in fields[0]
        if key in wanted and all(key in one for one in fields)
    ]


def _position_lines(results: list[Scores]) -> list[tuple[str, list[Cell]]]:
    return [
        (f"loss at {stretch}", [Cell(f"{scores['loss_by_position'][stretch]:.4f}") for scores in results])
        for stretch in results[0].get("loss_by_position", {})
    ]


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 50 else f"{text[:47]}..."


def _format(value: float, style: str, scores: Scores) -> str:
    if style == "count":
        return f"{round(value * len(scores['answers'])):,} of {len(scores['answers']):,}"
    return _percent(value) if style == "percent" else format(value, style)


def _line(key: str, kind: str, results: list[Scores]) -> tuple[str, list[Cell]]:
    (style, better), values = _MEASURES[key], [scores[key] for scores in results]
    if key.endswith("_interval"):
        return "  95% interval", [Cell(_interval(*value)) for value in values]
    texts = [_format(value, style, results[0]) for value in values]
    best = texts[values.index(better(values))] if better and len(set(texts)) > 1 else None
    name = _LOSS.get(kind, key) if key == "loss" else _COUNTS.get(key, key.replace("_", " "))
    return name, [
        Cell(text, "best" * (text == best), has_failures=key == "failure_rate" and value > 0)
        for text, value in zip(texts, values, strict=True)
    ]


def blocks(comparison: Comparison) -> list[Block]:
    found = []
    for number, (task, name) in enumerate(zip(comparison.tasks, comparison.data_names(), strict=True)):
        results, kind = [column.scores[number] for column in comparison.columns], task.counts["kind"]
        beside_accuracy = ("perplexity", "bits_per_byte") if "accuracy" in results[0] else ()  # left to the JSON
        lines = [_line(key, kind, results) for key in _MEASURES if key in results[0] and key not in beside_accuracy]
        lines += _position_lines(results) + _field_lines(results)
        lines.append(("in training data", [_overlap(scores, task.counts["rows"]) for scores in results]))
        found.append(Block(name, _note(task, results[0]), lines))
    return found


def _width(text: str) -> int:
    """A Chinese character takes two columns of a terminal."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def as_text(comparison: Comparison) -> str:
    table, names = blocks(comparison), comparison.model_names()
    rows = [names, *([cell.text for cell in cells] for block in table for _, cells in block.lines)]
    widths = [max(map(_width, column)) + 3 for column in zip(*rows, strict=True)]
    first = max(18, *(_width(label) for block in table for label, _ in block.lines))

    def line(label: str, texts: list[str]) -> str:
        cells = (" " * (width - _width(text)) + text for width, text in zip(widths, texts, strict=True))
        return f"  {label}{' ' * (first - _width(label))}{''.join(cells)}"

    lines = [line("", names)]
    for number, block in enumerate(table):
        lines.append(f"{block.name}: {block.note}")
        lines += [line(label, [cell.text for cell in cells]) for label, cells in block.lines]
        for name, column in zip(names, comparison.columns, strict=True):
            if confusions := column.scores[number].get("confusions", [])[:5]:
                lines.append(f"  commonest confusions of {name} (reference -> answer)")
                lines += [f"  {c['count']:>5}  {_short(c['reference'])} -> {_short(c['answer'])}" for c in confusions]
    if any(cell.mark == "warn" for block in table for _, cells in block.lines for cell in cells):
        lines.append("Rows that were in the training data flatter a model: they measure memory.")
    lines.append("Only exact copies of training rows are found.")
    if any(task.counts["kind"] == "prompts" for task in comparison.tasks):
        lines.append("--report FILE.html and --json show the answers.")
    elif any(task.counts["kind"] == "chat" for task in comparison.tasks):
        lines.append("--prompts FILE has the model answer those questions, and scores its answers.")
    return "\n".join(lines)
