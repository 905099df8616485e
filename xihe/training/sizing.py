"""Whether a run fits in memory, and how long it will take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch

from xihe.devices import device_name, peak_memory
from xihe.errors import UserError
from xihe.training.options import RunOptions
from xihe.training.plan import Plan
from xihe.training.progress import Interval

DRY_RUN_UPDATES = 4


def forecast(timed: Sequence[Interval], plan: Plan, tokens: float, device: torch.device) -> str:
    """`tokens` are those of the whole run. The first update is left out of the rate, since it warms everything up."""
    steady = sum(timed[1:] or timed, Interval())
    rate, peak = steady.tokens / steady.seconds, peak_memory(device)
    return "\n".join(
        [
            f"Dry run of {len(timed)} update(s) on {device_name(device)}. Nothing was saved.",
            f"Rate: {rate:,.0f} tokens/s",
            f"Peak memory: {f'{peak / 1e9:.2f} GB' if peak else 'not known on this system'}",
            f"Expected: {timedelta(seconds=round(tokens / rate))} for {plan.steps:,} updates, plus validation",
        ]
    )


def _smaller_batches(options: RunOptions) -> str:
    size, steps = options.batch_size, options.accumulation_steps
    if size == 1:
        first = "" if options.gradient_checkpointing else "--gradient_checkpointing, "
        return f"Try {first}a lower --max_seq_len or a smaller model"
    smaller = max(divisor for divisor in range(1, size // 2 + 1) if size % divisor == 0)
    return f"Try --batch_size {smaller} --accumulation_steps {steps * size // smaller}, which make the same updates"


@contextmanager
def advice_on_memory(options: RunOptions) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # only CUDA's has a class of its own
        if not any(words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory")):
            raise
        raise UserError(f"the run is out of memory. {_smaller_batches(options)}") from None
