"""Train full SFT and the seven adapters on one base, split and budget, and compare them.

Each runs at its default learning rate, in a process of its own so that peak memory is its own, and one after another.
"""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from matplotlib.figure import Figure

from xihe import ROOT
from xihe.adapters import METHODS
from xihe.base.cli import run
from xihe.base.devices import DEVICE_HELP, choose_device
from xihe.base.errors import UserError
from xihe.base.files import atomic_write, read_json, write_json
from xihe.base.flags import option
from xihe.data.options import DataOptions
from xihe.dataset import train_and_validation
from xihe.scoring.scorers import SCORERS
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import ModelOptions, find_role, usual_role
from xihe.training.objective import evaluate, next_token_loss
from xihe.training.options import RunOptions

COLUMNS = {
    "Trained parameters": ",",
    "Validation loss": ".3f",
    "Frozen MB": ",.1f",
    "Peak MB": ",.0f",
    "Seconds": ".1f",
    "Score": ".1%",
}
READING = ("question_fields", "answer_field", "skip_bad_rows")


@dataclass(kw_only=True)
class Options(ModelOptions, DataOptions):
    init_from: str = option("", "role to start from (default: Instruct, or else the imported weights)")
    prompts: str | None = option(None, "a test file with answers, on which each result is scored")
    max_new_tokens: int = option(64, "longest answer to those", at_least=1)
    methods: str = option(",".join(["full", *METHODS]), "which to run")
    epochs: int = option(1, "passes over the data", at_least=1)
    max_steps: int | None = option(None, "or this many updates", at_least=1)
    batch_size: int = option(8, "samples per update", at_least=1)
    val_ratio: float = option(0.1, "share to hold out", above=0, below=1)
    device: str = option("auto", DEVICE_HELP)
    output_path: Path = option(Path("out/benchmarks"), "folder for peft.json and peft.png", alias="output_dir")


def score(folder: Path | str, role: str, options: Options) -> float:
    """The first measure that applies to --prompts, such as json_match. In a process of its own, as training is."""
    flags = [
        "--save_dir",
        str(folder),
        "--role",
        role,
        "--json",
        *as_flags(options, "prompts", "max_new_tokens", "device"),
    ]
    scores = json.loads(subprocess.check_output([sys.executable, ROOT / "eval_model.py", *flags]))
    if not (found := [scores[name] for name in SCORERS if name in scores]):
        raise UserError(f"{options.prompts} has no answers to score against")
    return found[0]


def as_flags(options: Options, *names: str) -> list[str]:
    values = {name: getattr(options, name) for name in (*names, *READING)}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in values.items() if value]


def train(method: str, base: Checkpoint, options: Options) -> dict[str, float]:
    """In a scratch folder, so that the user's own roles and adapters stay as they are."""
    with TemporaryDirectory() as scratch:
        for path in (base.config_path, base.tokenizer_path, base.weights_path):
            shutil.copy(path, scratch)
        flags = ["--save_dir", scratch, "--compile", "off", "--log_interval", "100", "--eval_interval", str(10**9)]
        flags += [
            "--init_from",
            base.role,
            *as_flags(options, "epochs", "max_steps", "batch_size", "val_ratio", "device"),
        ]
        flags += ["--save_as", "Full"] * (method == "full")
        if subprocess.call([sys.executable, ROOT / f"{method}_sft.py", *options.data_path, *flags], stdout=sys.stderr):
            raise UserError(f"{method}_sft.py failed")
        (record,) = map(read_json, Path(scratch).glob("runs/*/run.json"))
        sizes = [record["frozen_bytes"] / 1e6, (record["peak_memory_bytes"] or 0) / 1e6]
        values = [record["parameters"], record["val_loss"], *sizes, record["seconds"]]
        if options.prompts:
            role = "Full" if method == "full" else f"{METHODS[method].title}-Default"
            if method == "qlora":  # merged, it computes the same without dequantising for every token
                merge = ["--save_dir", scratch, "--role", role, "--save_as", role := "Merged"]
                subprocess.check_call([sys.executable, ROOT / "convert_model.py", *merge], stdout=sys.stderr)
            values.append(score(scratch, role, options))
    return dict(zip(COLUMNS, values, strict=False))


def plot(results: dict[str, dict[str, float]], untuned: float, path: Path) -> None:
    figure = Figure(figsize=(12, 3.4), dpi=100, layout="constrained")
    columns = [column for column in next(iter(results.values())) if column != "Frozen MB"]
    for axes, column in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
        values = [result[column] for result in results.values()]
        bars = axes.barh(list(results), values, log=column == "Trained parameters")
        axes.bar_label(bars, [format(value, COLUMNS[column]) for value in values], padding=3, fontsize=8)
        axes.set(title=column, xmargin=0.45, ylim=(len(results) - 0.4, -0.6))
        if column == "Validation loss":
            axes.axvline(untuned, color="grey", linestyle="--")
            axes.set_title(f"{column} (dashed: untuned)")
    with atomic_write(path) as file:
        figure.savefig(file, format="png")


def main(options: Options) -> None:
    methods = options.methods.split(",")
    if unknown := set(methods) - {"full", *METHODS}:
        raise UserError(f"there is no method {min(unknown)}. Choose among {Options.methods}")
    role = options.init_from or usual_role(options.save_dir, options.model_name, "Instruct")
    base = find_role(options.save_dir, options.model_name, role)
    data: dict[str, Any] = {name: getattr(options, name) for name in ("data_path", "val_ratio", *READING)}
    _, held_out = train_and_validation("chat", base.tokenizer(), RunOptions(**data))
    results = {method: train(method, base, options) for method in methods}
    # Last, because a child process's peak memory starts from its parent's.
    model = base.load().to(choose_device(options.device))
    untuned = evaluate(model, held_out, next_token_loss, options.batch_size)["loss"]

    before = {"Validation loss": untuned}
    before |= {"Score": score(options.save_dir, base.label, options)} if options.prompts else {}

    columns = list(results[methods[0]])
    print(f"| Method | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for method, result in ({"untuned": before} | results).items():
        print(f"| {method} | {' | '.join(format(result[c], COLUMNS[c]) if c in result else '' for c in columns)} |")
    write_json(options.output_path / "peft.json", {"base": base.label, "untuned": untuned, "methods": results})
    plot(results, untuned, options.output_path / "peft.png")


if __name__ == "__main__":
    run(main, Options)
