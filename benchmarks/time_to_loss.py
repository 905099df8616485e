"""How long pretrain.py, at its default flags, takes to reach the validation loss at which transformers ends.

The peer gets the best of --peer_rates. A schedule is made for a run's length, so Xihe makes whole runs, each a fifth
shorter than the next, and the shortest that reaches the loss counts. Times are from the start of the process.
"""

import math
from bisect import bisect_left
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure as Canvas

from benchmarks.figures import OURS, Figure
from benchmarks.setting import Setting
from benchmarks.shapes import SHAPES
from benchmarks.turns import in_turns
from xihe.base.console import log
from xihe.base.files import atomic_write

SEEDS = (42, 43)
SHORTER = 0.8
FIRST_GUESS = 0.06  # the share of the peer's updates that the search starts from


class Run(NamedTuple):
    steps: int
    seconds: float
    val_loss: float
    curve: list[tuple[float, float]]  # seconds and training loss


def _train(label: str, command: list[str]) -> Run:
    runner = in_turns({label: command})[label]
    seconds, loss = runner.found(r"val_loss ([\d.]+) *(?:lr|$)")[-1]
    curve = [(at, float(value)) for at, value in runner.found(r"^step .*?  loss ([\d.]+)")]
    run = Run(runner.steps()[-1][1], seconds, float(loss), curve)
    log(f"{label}: {run.steps} updates, {run.seconds:.0f} s, validation loss {run.val_loss:.4f}")
    return run


def _shortest_run(setting: Setting, flags: dict[str, Any], goal: float, guess: float) -> tuple[Run | None, list[Run]]:
    """Search from `guess` updates, down while runs reach the goal, or up until one does. Also returns all the runs."""
    lengths = sorted({math.ceil(round(setting.peer_steps * SHORTER**power, 3)) for power in range(30)})
    index = min(bisect_left(lengths, guess), len(lengths) - 1)
    runs: dict[int, Run] = {}
    while 0 <= index < len(lengths) and index not in runs:
        command = setting.ours("pretrain", **flags, max_steps=lengths[index])
        runs[index] = _train(f"{OURS}, seed {flags['seed']}", command)
        index += -1 if runs[index].val_loss <= goal else 1
    return min((run for run in runs.values() if run.val_loss <= goal), default=None), list(runs.values())


def plot(runs: dict[str, list[Run]], path: Path) -> None:
    canvas = Canvas(figsize=(7.5, 4), dpi=110, layout="constrained")
    axes = canvas.subplots()
    for (who, seeds), colour in zip(runs.items(), ("tab:red", "tab:blue"), strict=True):
        for index, run in enumerate(seeds):
            times, losses = np.array(run.curve).T
            axes.plot(times / 60, losses, color=colour, linewidth=1, alpha=0.6, label=None if index else who)
            axes.plot(run.seconds / 60, run.val_loss, "o", color=colour, markeredgecolor="black", zorder=3)
    goal = min(run.val_loss for run in runs["transformers"])
    axes.axhline(goal, color="grey", linestyle="--", linewidth=1)
    axes.set(xlabel="minutes since the command began", ylabel="loss", xlim=(0, None), ylim=(goal - 0.4, goal + 2.6))
    axes.set_title("4.6M parameters, two seeds: training loss, and final validation loss (dots)", fontsize=11)
    axes.legend()
    axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        canvas.savefig(file, format="png")


def time_to_loss(setting: Setting, folder: Path) -> list[Figure]:
    flags = SHAPES["4.6M"] | {"data_path": setting.text, "save_dir": folder}

    def peer(seed: int, rate: float) -> Run:
        command = setting.peer("pretrain", **flags, max_steps=setting.peer_steps, seed=seed, learning_rate=rate)
        return _train(f"transformers, seed {seed}, rate {rate}", command)

    rates = sorted(map(float, setting.peer_rates.split(",")))
    sweep = {rate: peer(SEEDS[0], rate) for rate in rates}
    best = min(rates, key=lambda rate: sweep[rate].val_loss)
    runs: dict[str, list[Run]] = {OURS: [], "transformers": []}
    guess, tried = FIRST_GUESS * setting.peer_steps, {}
    for seed in SEEDS:
        theirs = sweep[best] if seed == SEEDS[0] else peer(seed, best)
        ours, tried[seed] = _shortest_run(setting, flags | {"seed": seed}, theirs.val_loss, guess)
        runs["transformers"].append(theirs)
        if ours:
            runs[OURS].append(ours)
            guess = ours.steps
    plot(runs, setting.output_path / "time-to-loss.png")

    notes = {who: ", ".join(f"{run.val_loss:.3f} in {run.steps} updates" for run in runs[who]) for who in runs}
    notes["transformers"] += f", at rate {best}" + ", the edge of those tried" * (best not in rates[1:-1])
    seconds = {who: [run.seconds for run in runs[who]] for who in runs}
    if len(runs[OURS]) < len(SEEDS):  # a median of the lucky seeds would flatter
        seconds[OURS], notes[OURS] = [], "not every seed reached the loss in as many updates as the peer's"
    details = {
        "peer_rates": {rate: run._asdict() for rate, run in sweep.items()},
        "peer_runs": [run._asdict() for run in runs["transformers"]],
        "our_runs": {seed: [run._asdict() for run in made] for seed, made in tried.items()},
    }
    return [Figure("Time to the peer's loss", "s", seconds, notes, details)]
