"""A run's loss curves, laid out for the report. Places are in percent of the plot, from its top left."""

import math
from pathlib import Path
from typing import NamedTuple

from xihe.store.runs import leading_metric, read_metrics, read_record, with_initial_loss

MAX_POINTS = 300  # drawn of one curve
MAX_TICKS = 6
LOG_SPAN = 10  # a loss that falls by this factor would lie flat on a linear axis for most of the run


class Curve(NamedTuple):
    name: str
    points: list[tuple[float, float]]
    last: float
    best: float
    best_step: int


class Plot(NamedTuple):
    curves: list[Curve]
    ticks: list[tuple[str, float]]
    is_log: bool
    steps: int
    metric: str  # loss, or reward


def _ticks(low: float, high: float, is_log: bool) -> list[float]:
    """Round values between the two, so that the axis names no loss far from those that the run had."""
    from matplotlib.ticker import LogLocator, MaxNLocator  # slow to import

    if is_log:
        locator = LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=100)
        ticks = [tick for tick in locator.tick_values(low, high) if low <= tick <= high]
        return ticks[:: math.ceil(len(ticks) / MAX_TICKS)]
    if low == high:
        return [low]
    candidates = MaxNLocator(MAX_TICKS - 1, steps=[1, 2, 5, 10], min_n_ticks=3).tick_values(low, high)
    return [tick for tick in candidates if low <= tick <= high]


def loss_plot(run_dir: Path) -> Plot | None:
    """None for weights that have no record."""
    if not (rows := read_metrics(run_dir)):
        return None
    rows = with_initial_loss(rows, read_record(run_dir).get("initial_val_loss"))
    metric = leading_metric(rows)
    series = {
        name: [(row["step"], row[key]) for row in rows if math.isfinite(row.get(key, math.nan))]
        for name, key in (("training", metric), ("validation", f"val_{metric}"))
    }
    if not (losses := [loss for points in series.values() for _, loss in points]):
        return None
    low, high, steps = min(losses), max(losses), max(rows[-1]["step"], 1)
    is_log = metric == "loss" and low > 0 and high >= LOG_SPAN * low

    def height(loss: float) -> float:
        if low == high:
            return 50
        return round(
            100 * (math.log(high / loss) / math.log(high / low) if is_log else (high - loss) / (high - low)), 2
        )

    def curve(name: str, points: list[tuple[int, float]]) -> Curve:
        best = (min if metric == "loss" else max)(points, key=lambda point: point[1])
        drawn = sorted({*points[:: len(points) // MAX_POINTS + 1], best, points[-1]})
        places = [(round(100 * step / steps, 2), height(loss)) for step, loss in drawn]
        return Curve(name, places, last=points[-1][1], best=best[1], best_step=best[0])

    ticks = [(f"{tick:g}", height(tick)) for tick in _ticks(low, high, is_log)]
    return Plot([curve(name, points) for name, points in series.items() if points], ticks, is_log, steps, metric)
