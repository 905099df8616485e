"""Run jobs in other processes, in order. A pool would lose every job in flight when one crashes its process."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from types import ModuleType
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_AHEAD = 16  # finished results a worker may pile up behind a slow job


@contextmanager
def _main_hidden() -> Iterator[None]:
    """A spawned process first imports the main module, which would run a caller's unguarded script once more."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def map_in_processes(
    work: Callable[[Job], Result], jobs: Sequence[Job], workers: int | None
) -> Generator[Result | None, None, None]:
    """Yield each job's result, or None if its process died. What `work` raises is raised here."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(workers or min(cores, 8), len(jobs))
    context = multiprocessing.get_context("spawn")  # a fork would inherit the locks of the caller's threads
    processes: dict[Any, Any] = {}  # by our end of their pipe
    busy: dict[Any, int] = {}
    results: dict[int, Result | None] = {}
    handed_out = 0

    def idle_pipe() -> Any:
        if idle := processes.keys() - busy.keys():
            return idle.pop()
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, work, max(cores // workers, 1)), daemon=True)
        with _main_hidden():
            process.start()
        theirs.close()  # so that the worker's death closes the pipe
        processes[ours] = process
        return ours

    def stop(pipe: Any) -> None:
        process = processes.pop(pipe)
        process.kill()
        process.join()
        pipe.close()

    try:
        for wanted in range(len(jobs)):
            while wanted not in results:
                while len(busy) < workers and handed_out < min(len(jobs), wanted + _AHEAD * workers):
                    pipe = idle_pipe()
                    with suppress(ConnectionError):  # a dead worker is noticed below
                        pipe.send(jobs[handed_out])
                    busy[pipe], handed_out = handed_out, handed_out + 1
                ready: list[Any] = wait(list(busy))
                for pipe in ready:
                    try:
                        result = pipe.recv()
                    except (EOFError, OSError):
                        result = None
                        stop(pipe)
                    if isinstance(result, Exception):
                        raise result
                    results[busy.pop(pipe)] = result
            yield results.pop(wanted)
    finally:
        for pipe in list(processes):
            stop(pipe)


def _serve(pipe: Any, work: Callable[[Any], Any], threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops its workers
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    with suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            job = pipe.recv()
            try:
                result = work(job)
            except Exception as error:
                result = error
            pipe.send(result)
