"""Train full SFT and the seven adapters on one base, split and budget, and compare them.

Each runs at its default rate, in a process of its own so that peak memory is its own, and one after another.
"""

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
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import ModelOptions, find_role
from xihe.training.objective import evaluate, next_token_loss
from xihe.training.options import RunOptions

COLUMNS = {
    "Trained parameters": ",",
    "Validation loss": ".3f",
    "Frozen MB": ",.1f",
    "Peak MB": ",.0f",
    "Seconds": ".1f",
}


@dataclass(kw_only=True)
class Options(ModelOptions, DataOptions):
    init_from: str = option("Instruct", "role to start from")
    methods: str = option(",".join(["full", *METHODS]), "which to run")
    epochs: int = option(1, "passes over the data", at_least=1)
    max_steps: int | None = option(None, "or this many updates", at_least=1)
    batch_size: int = option(8, "samples per update", at_least=1)
    val_ratio: float = option(0.1, "share to hold out", above=0, below=1)
    device: str = option("auto", DEVICE_HELP)
    output_path: Path = option(Path("out/benchmarks"), "folder for peft.json and peft.png", alias="output_dir")


def train(method: str, base: Checkpoint, options: Options) -> dict[str, float]:
    """In a scratch folder, so that the user's own roles and adapters stay as they are."""
    with TemporaryDirectory() as scratch:
        for path in (base.config_path, base.tokenizer_path, base.weights_path):
            shutil.copy(path, scratch)
        flags = ["--save_dir", scratch, "--compile", "off", "--log_interval", "100", "--eval_interval", str(10**9)]
        for name in ("init_from", "epochs", "max_steps", "batch_size", "val_ratio", "device"):
            flags += [] if getattr(options, name) is None else [f"--{name}", str(getattr(options, name))]
        flags += ["--skip_bad_rows"] * options.skip_bad_rows + ["--save_as", "Full"] * (method == "full")
        if subprocess.call([sys.executable, ROOT / f"{method}_sft.py", *options.data_path, *flags], stdout=sys.stderr):
            raise UserError(f"{method}_sft.py failed")
        (record,) = map(read_json, Path(scratch).glob("runs/*/run.json"))
    sizes = [record["frozen_bytes"] / 1e6, (record["peak_memory_bytes"] or 0) / 1e6]
    return dict(zip(COLUMNS, [record["parameters"], record["val_loss"], *sizes, record["seconds"]], strict=True))


def plot(results: dict[str, dict[str, float]], untuned: float, path: Path) -> None:
    figure = Figure(figsize=(12, 3.4), dpi=100, layout="constrained")
    columns = [column for column in COLUMNS if column != "Frozen MB"]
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
    base = find_role(options.save_dir, options.model_name, options.init_from)
    data: dict[str, Any] = {name: getattr(options, name) for name in ("data_path", "skip_bad_rows", "val_ratio")}
    _, held_out = train_and_validation("chat", base.tokenizer(), RunOptions(**data))
    results = {method: train(method, base, options) for method in methods}
    # Last, because a child process's peak memory starts from its parent's.
    model = base.load().to(choose_device(options.device))
    untuned = evaluate(model, held_out, next_token_loss, options.batch_size)["loss"]

    print(f"| Method | {' | '.join(COLUMNS)} |\n| --- |{' ---: |' * len(COLUMNS)}\n| untuned | | {untuned:.3f} | | | |")
    for method, result in results.items():
        print(f"| {method} | {' | '.join(format(result[column], style) for column, style in COLUMNS.items())} |")
    write_json(options.output_path / "peft.json", {"base": base.label, "untuned": untuned, "methods": results})
    plot(results, untuned, options.output_path / "peft.png")


if __name__ == "__main__":
    run(main, Options)
