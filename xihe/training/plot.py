"""A run's loss curve."""

from pathlib import Path
from typing import Any

from xihe.files import atomic_write


def plot_losses(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, so not before the first update
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 5), dpi=110, layout="constrained")
    losses, rates = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    for axes, key, style in (
        (losses, "loss", {"label": "training", "linewidth": 1}),
        (losses, "val_loss", {"label": "validation", "marker": "o"}),
        (rates, "lr", {"color": "grey"}),
    ):
        if points := [(row["step"], row[key]) for row in rows if key in row]:
            axes.plot(*zip(*points, strict=True), **{"marker": "." if len(points) < 30 else "", **style})
            axes.grid(alpha=0.3)
    settled = max(row.get(key, 0) for row in rows[len(rows) // 20 :] for key in ("loss", "val_loss"))
    lowest = min(row[key] for row in rows for key in ("loss", "val_loss") if key in row)
    margin = 0.05 * (settled - lowest) + 0.01
    losses.set(ylabel="loss", ylim=(lowest - margin, settled + 3 * margin))  # the first plunge would flatten the rest
    losses.legend()
    rates.set(xlabel="update", ylabel="learning rate", ylim=(0, None))
    rates.xaxis.set_major_locator(MaxNLocator(integer=True))
    with atomic_write(path) as file:
        figure.savefig(file, format="png")
