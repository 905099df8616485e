"""Whether a run fits in memory, and how long it will take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch

from xihe.base.console import advice, is_main_process
from xihe.base.devices import device_name, peak_memory
from xihe.base.errors import UserError
from xihe.training.objective import StepStats
from xihe.training.options import RunOptions

_DRY_RUN_FLOPS = 6e12  # a quarter of a minute on two fast cores


def dry_run_updates(parameters: int, tokens: float, steps: int) -> int:
    """As many as are cheap, since memory grows over a run's first few dozen. `tokens` and `steps` are the run's."""
    return max(6, min(60, steps, round(_DRY_RUN_FLOPS / (6 * parameters * tokens / steps))))


def print_forecast(timed: Sequence[StepStats], steps: int, tokens: float, device: torch.device) -> None:
    """`steps` and `tokens` are the whole run's. Three updates warm everything up, and do not count for speed."""
    steady = sum(timed[3:] or timed[-1:], StepStats())
    speed, peak = steady.tokens / steady.seconds, peak_memory(device)
    if is_main_process():
        print(f"Dry run of {len(timed)} update(s) on {device_name(device)}. Nothing was saved.")
        print(f"Rate: {speed:,.0f} tokens/s")
        print(f"Peak memory: {f'{peak / 1e9:.2f} GB' if peak else 'not known on this system'}")
        print(f"Expected: {timedelta(seconds=round(tokens / speed))} for {steps:,} updates, plus validation")


def _smaller_batches(options: RunOptions) -> str:
    size, steps = options.batch_size, options.accumulation_steps
    if size == 1:
        first = "" if options.gradient_checkpointing else "--gradient_checkpointing, "
        return f"Try {first}a lower --max_seq_len or a smaller model"
    smaller = max(divisor for divisor in range(1, size // 2 + 1) if size % divisor == 0)
    return f"Try --batch_size {smaller} --accumulation_steps {steps * size // smaller}, which make the same updates"


@contextmanager
def explain_out_of_memory(options: RunOptions) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # only CUDA's has a class of its own
        if not any(words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory")):
            raise
        raise UserError("the run is out of memory" + advice(f". {_smaller_batches(options)}")) from None
