"""Keeping up speed on a CPU that other programs use too.

Between operations, torch's threads spin while they wait for each other, which is fastest on an idle machine. On a busy
one they spin away the time that the thread they wait for needs. Fewer threads would round sums differently, so that a
run would depend on what else is running. Instead the same threads are made to sleep while they wait.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from time import perf_counter
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")
_INTERVAL = 0.25  # seconds between looks
_CROWDED, _FREE = 0.15, 0.05  # of the time that the threads wanted a core, the share for which they had none


def scheduled_seconds() -> np.ndarray:
    """How long this process's threads have run, and have waited for a core. Only Linux says; elsewhere both are 0."""
    totals = np.zeros(2)
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            totals += [int(field) / 1e9 for field in path.read_bytes().split()[:2]]
    return totals


def threads_that_sleep() -> ThreadPoolExecutor:
    """GNU OpenMP cannot be told to stop spinning, but does so while it has more threads than there are cores.

    It keeps a team for each thread that has used it. So this thread's idle team is the switch, until it is shut down.
    """
    spare = ThreadPoolExecutor(1)
    spare.submit(torch.ones, 2**17).result()  # large enough to be split among threads
    return spare


def adapt_to_contention(updates: Iterable[T]) -> Iterator[T]:
    """The same updates. Between them, it looks whether this process has had to wait for a core."""
    is_crowded, looked, totals = False, perf_counter(), scheduled_seconds()
    with ExitStack() as sleeping:
        for update in updates:
            yield update
            if (now := perf_counter()) - looked > _INTERVAL:
                before, looked, totals = totals, now, scheduled_seconds()
                ran, waited = totals - before
                was_crowded, is_crowded = is_crowded, waited > (ran + waited) * (_FREE if is_crowded else _CROWDED)
                if not is_crowded:
                    sleeping.close()
                elif not was_crowded:
                    sleeping.enter_context(threads_that_sleep())
