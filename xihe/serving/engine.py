"""The one thread that runs models. Requests for the same model share a batch, and the models take turns."""

import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Condition
from typing import NamedTuple

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.inference.batch import CausalLM, Row, RunningBatch
from xihe.inference.prefixes import RecentSequences
from xihe.serving.catalog import ServedModel
from xihe.serving.errors import ApiError
from xihe.serving.options import ServingOptions


class Progress(NamedTuple):
    tokens: int  # so many of the row's reply may be read, with their log-probabilities
    finish: str | None


@dataclass(eq=False)
class Job:
    """One answer. A request may ask for several."""

    served: ServedModel
    row: Row
    report: Callable[[Progress | ApiError], object]
    interval: float = 0.0  # the least time between two reports. The last token is always reported at once
    due: float = 0.0  # when the next report is, by time.monotonic
    held_back: deque["Job"] = field(default_factory=deque, init=False)  # one queue for all the jobs of its request


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError):  # about a model's files: a request's own faults are ApiErrors
        return ApiError(500, str(error), code="model_unusable")
    log("".join(traceback.format_exception(error)))
    return ApiError(500, f"the server failed ({type(error).__name__}). Its log has the details")


class Engine:
    def __init__(self, load: Callable[[ServedModel], CausalLM], limits: ServingOptions) -> None:
        self._load, self._limits = load, limits
        self._changed = Condition()  # guards the next two, which other threads touch
        self._jobs: dict[Job, None] = {}  # waiting or running, oldest first
        self._closed = False
        self._running: list[Job] = []
        self._batches: dict[ServedModel, RunningBatch] = {}  # the models in memory, least recently asked for first
        # Makes the reports, on whichever thread it likes. It gets a whole pass's at once, to wake that thread once.
        self.call_soon: Callable[[Callable[[], object]], object] = lambda reports: reports()

    def submit(self, *jobs: Job) -> None:
        """The jobs of one request, which takes one place in the queue.

        Only a batch of them line up at once, and another as each ends. So later requests need not wait for them all.
        """
        with self._changed:
            if self._closed:
                raise ApiError(503, "the server is stopping")
            if len({id(job.held_back) for job in self._jobs}) >= self._limits.max_batch + self._limits.max_queue:
                raise ApiError(429, "the queue is full. Try again shortly", code="queue_full")
            held_back = deque(jobs[self._limits.max_batch :])
            for job in jobs:
                job.held_back = held_back
            self._jobs |= dict.fromkeys(jobs[: self._limits.max_batch])
            self._changed.notify()

    def withdraw(self, job: Job) -> None:
        """Its place in the queue is free at once, and its row before the next pass."""
        with self._changed:
            if job in self._jobs:
                del self._jobs[job]
                if job.held_back:
                    self._jobs[job.held_back.popleft()] = None

    def abandon(self, *jobs: Job, error: ApiError | None = None) -> None:
        """Withdraw them, with those that their requests hold back. They report the `error`, if there is one."""
        with self._changed:
            for job in jobs:
                job.held_back.clear()
            unfinished = [job for job in jobs if job in self._jobs]
            for job in unfinished:
                self.withdraw(job)
            if error:
                self._send([(job, error) for job in unfinished])

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.abandon(*self._jobs, error=ApiError(503, "the server is stopping"))
            self._changed.notify()

    def run(self) -> None:
        while not self._closed:
            self.step()
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._running or self._closed)

    def step(self) -> None:
        """Let waiting jobs in, then make one pass of each model that has work."""
        with self._changed:
            running = set(self._running)
            waiting = [job for job in self._jobs if job not in running]
        for job in waiting:
            self._free_rows()
            if job in self._jobs and not self._admit(job):
                break  # later ones must not overtake it, or a busy model would keep it out for ever
        for served, batch in list(self._batches.items()):
            self._free_rows()
            if jobs := [job for job in self._running if job.served is served]:
                try:
                    advanced = batch.step()
                    self._report([job for job in jobs if job.row in advanced])
                except Exception as error:
                    self._fail(jobs, error)

    def batch_for(self, served: ServedModel) -> RunningBatch | None:
        """Load the model if need be. None while the memory is taken by models that are at work."""
        if served in self._batches:
            self._batches[served] = self._batches.pop(served)
            return self._batches[served]
        if len(self._batches) >= self._limits.max_models:
            if not (idle := [other for other, batch in self._batches.items() if not batch.rows]):
                return None
            del self._batches[min(idle, key=ServedModel.is_current)]  # an outdated one, or else the first
        model = self._load(served)
        if not served.is_current():  # the prompt may have been made with another tokenizer
            raise ApiError(503, f"{served.name} was replaced just now. Send the request again")
        self._batches[served] = RunningBatch(model, served.tokenizer.stop_ids, RecentSequences())
        return self._batches[served]

    def _admit(self, job: Job) -> bool:
        """False if it has to wait."""
        try:
            if len(self._running) >= self._limits.max_batch or not (batch := self.batch_for(job.served)):
                return False
            batch.join(job.row)
            self._running.append(job)
        except Exception as error:
            self._fail([job], error)
        return True

    def _report(self, jobs: list[Job]) -> None:
        now, events = time.monotonic(), []
        with self._changed:
            for job in jobs:
                reply = job.row.reply
                if job in self._jobs and (reply.finish or now >= job.due):
                    events.append((job, Progress(len(reply.tokens), reply.finish)))
                    job.due = now + job.interval
                if reply.finish:
                    self.withdraw(job)
            self._send(events)

    def _send(self, events: Sequence[tuple[Job, Progress | ApiError]]) -> None:
        if events:
            self.call_soon(lambda: [job.report(event) for job, event in events])

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        self.abandon(*jobs, error=as_api_error(error))

    def _free_rows(self) -> None:
        with self._changed:
            gone = [job for job in self._running if job not in self._jobs]
        for job in gone:
            self._running.remove(job)
            try:
                self._batches[job.served].leave(job.row)
            except Exception as error:  # as after a fault of the device. The other rows can no longer be trusted
                self._fail([other for other in self._running if other.served is job.served], error)
