"""A run's loss curves and costs, as the report draws them."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from xihe.files import read_json
from xihe.training.report import read_metrics

MAX_POINTS = 300


def curves(run_dir: Path) -> dict[str, Any] | None:
    """Points and ticks in percent of the plot, from its top left. None for weights that have no record."""
    rows = read_metrics(run_dir)
    if not rows:
        return None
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
    if not (run_dir / "run.json").exists():
        return ""
    run = read_json(run_dir / "run.json")
    parts = [f"{run['parameters']:,} trained parameters", f"{run['tokens']:,} tokens"]
    parts.append(f"{timedelta(seconds=round(run['wall_seconds']))} on {run['device']} in {run['precision']}")
    parts += [f"peak {run['peak_memory_bytes'] / 1e9:.1f} GB"] if run["peak_memory_bytes"] else []
    return ", ".join(parts + ([] if run["status"] == "finished" else [run["status"]]))
