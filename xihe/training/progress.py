"""How far a run has come. Saved with it, so that its logs resume as exactly as its weights."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Interval:
    """Sums over one update, or over those since the last log line."""

    loss: float = 0.0
    terms: int = 0
    balance: float = 0.0
    samples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)

    def __add__(self, other: "Interval") -> "Interval":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "metrics"}
        return Interval(**sums, metrics={name: self.metrics.get(name, 0) + x for name, x in other.metrics.items()})


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # spent in updates
    val_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None

    def advance(self, update: Interval) -> None:
        self.step += 1
        self.tokens += update.tokens
        self.seconds += update.seconds

    def note_validation(self, loss: float) -> bool:
        """Returns whether it is the lowest so far."""
        self.val_loss = loss
        if self.best_val_loss is None or loss < self.best_val_loss:
            self.best_val_loss, self.best_step = loss, self.step
        return self.best_step == self.step
