"""What a benchmark found, as a table row or as JSON."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

OURS = "xihe"
HEADER = """| Work | Who | Median | Middle half | Count | Xihe's gain | Notes |
| --- | --- | ---: | ---: | ---: | ---: | --- |"""


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


@dataclass
class Figure:
    work: str
    unit: str  # a rate, such as tokens/s, is better when higher; anything else when lower
    samples: dict[str, list[float]]  # by who was measured
    notes: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # for JSON alone

    def gain(self, over: str) -> float | None:
        """How many times better Xihe's median is."""
        if over == OURS or not self.samples[OURS]:
            return None
        ratio = median(self.samples[over]) / median(self.samples[OURS])
        return 1 / ratio if self.unit.endswith("/s") else ratio

    def as_json(self) -> dict[str, Any]:
        sides = {
            who: {
                "median": median(values) if values else None,
                "quartiles": np.percentile(values, [25, 75]).tolist() if values else None,
                "samples": values,
                "gain": self.gain(who),
                "note": self.notes.get(who),
            }
            for who, values in self.samples.items()
        }
        return {"work": self.work, "unit": self.unit, "sides": sides, **self.details}

    def as_rows(self) -> str:
        rows = []
        for who, side in self.as_json()["sides"].items():
            count = len(side["samples"])
            middle = f"{_short(side['median'])} {self.unit}" if count else ""
            spread = " to ".join(map(_short, side["quartiles"])) if count > 1 else ""
            gain = f"{side['gain']:.2f}x" if side["gain"] else ""
            rows.append(f"| {self.work} | {who} | {middle} | {spread} | {count} | {gain} | {side['note'] or ''} |")
        return "\n".join(rows)
