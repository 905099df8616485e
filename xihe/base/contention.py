"""Keeping up speed on a CPU that other programs use too.

Between operations, torch's threads spin while they wait for each other, which is fastest on an idle machine. On a busy
one they spin away the time that the thread they wait for needs. Fewer threads would round sums differently, so that a
run would depend on what else is running. Instead the same threads are made to sleep while they wait.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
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


class Contention:
    """Call `adapt` between steps of work. It looks whether this process has had to wait for a core."""

    def __init__(self) -> None:
        self._looked, self._totals = perf_counter(), scheduled_seconds()
        self._spare: ThreadPoolExecutor | None = None

    def adapt(self) -> None:
        if (now := perf_counter()) - self._looked <= _INTERVAL:
            return
        before, self._looked, self._totals = self._totals, now, scheduled_seconds()
        ran, waited = self._totals - before
        if ran + waited < _INTERVAL / 2:  # it was idle, which shows nothing
            return
        if waited <= (ran + waited) * (_FREE if self._spare else _CROWDED):
            self.close()
        elif not self._spare:
            self._spare = threads_that_sleep()

    def close(self) -> None:
        if spare := self._spare:
            self._spare = None
            spare.shutdown()


def adapt_to_contention(updates: Iterable[T]) -> Iterator[T]:
    """The same updates, with a look between them."""
    with closing(Contention()) as contention:
        for update in updates:
            yield update
            contention.adapt()
