"""Send many requests, a few at a time, and keep each reply's chats as it comes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

from xihe.base.console import log, progress_bar
from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.base.interrupts import Interrupted, deferred_signals
from xihe.data.journal import Journal
from xihe.data.records import as_messages
from xihe.synthesis.server import Exchange, RequestFailed, Server, ServerOptions

FAILURES_IN_A_ROW = 10  # by then the fault is not chance, and each further request may cost money


class Request(NamedTuple):
    prompt: str
    source: str  # the topic or file, for its rows
    pairs: int  # how many it asks for
    one_chat: bool = False  # they are the turns of one chat, not a chat each

    @property
    def key(self) -> str:
        return fingerprint(self.prompt)


def _question_key(question: str) -> str:
    """A key for duplicates that ignores letter case, full-width forms, spaces and final punctuation."""
    return fingerprint(re.sub(r"\s|[?.!。]+$", "", unicodedata.normalize("NFKC", question).casefold()))


class _Collection:
    def __init__(self, path: Path, model: str) -> None:
        self.rows, self.notes = Journal.with_notes(path, {"generated_by": model})
        self.answered: set[str] = set()
        self.questions: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.old_replies: Counter[str] = Counter()  # by source, those whose notes name none, as older versions wrote

    def read(self) -> None:
        notes = {note["request"]: note.get("source") for note in self.notes.read_notes(self.rows)}
        self.answered, sources, source = set(notes), {}, ""
        for row in self.rows.read():
            self.answered.add(row.get("request", ""))
            self.questions.add(_question_key(row["messages"][0]["content"]))
            sources[row.get("request")] = row.get("source", "")
        for key in (key for key in notes if notes[key] is None):
            source = sources.get(key, source)  # a reply that gave no row counts with the one before it
            self.old_replies[source] += 1

    def without_finished_files(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Older versions cut files into other chunks, so their work is known by file and not by prompt.

        The number of chunks hardly differs, so a file is finished if it has had a reply for each.
        """
        for source, group in groupby(requests, lambda request: request.source):
            replies = self.old_replies.pop(source, 0)
            if len(head := list(islice(group, replies + 1))) <= replies:
                log(f"Passed over {source}: an older version finished it. To ask again, name a new output")
                self.counts["earlier"] += len(head)
            else:
                yield from chain(head, group)  # noqa: B031

    def add(self, request: Request, exchanges: list[Exchange]) -> None:
        exchanges, rows = exchanges[: request.pairs], []
        for chat in [exchanges] if request.one_chat and exchanges else [[exchange] for exchange in exchanges]:
            key = _question_key(chat[0][0])
            self.counts["duplicates" if key in self.questions else "new"] += 1
            if key not in self.questions:
                self.questions.add(key)
                messages = [message for exchange in chat for message in as_messages(*exchange)]
                rows.append({"messages": messages, "source": request.source, "request": request.key})
        self.rows.append(*rows)
        self.notes.append({"request": request.key, "source": request.source})


def collect(requests: Iterable[Request], path: Path, options: ServerOptions, from_files: bool = False) -> None:
    """A request that was answered before is not sent again. One that was sent is waited for, whatever else fails."""
    server, kept = Server(options), _Collection(path, options.model)
    failures: Counter[str] = Counter()
    running: dict[Future[list[Exchange]], Request] = {}
    fatal: Exception | None = None
    streak = 0

    def unanswered() -> Iterator[Request]:
        for request in kept.without_finished_files(requests) if from_files else requests:
            kept.counts["earlier"] += request.key in kept.answered
            if request.key not in kept.answered:
                kept.answered.add(request.key)
                yield request

    with kept.rows.lock(), ThreadPoolExecutor(options.concurrency) as pool, progress_bar(unit=" requests") as bar:
        kept.read()
        waiting = unanswered()
        first = next(waiting, None)  # a mistake in the input shows before signals are deferred, and before any cost
        waiting = chain([first] if first else [], waiting)
        log(f"Asking {options.model} at {options.base_url}")
        with deferred_signals() as stop:
            while True:
                try:
                    for request in islice(waiting, 0 if fatal or stop.signal else options.concurrency - len(running)):
                        running[pool.submit(server.ask, request.prompt)] = request
                except (UserError, OSError) as error:
                    fatal = error
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    request = running.pop(future)
                    bar.update()
                    try:
                        kept.add(request, future.result())
                        streak = 0
                    except RequestFailed as failure:
                        failures[str(failure)] += 1
                        if (streak := streak + 1) == FAILURES_IN_A_ROW:
                            fatal = UserError(f"{streak} requests in a row failed, so no more were sent")
                    except UserError as error:
                        fatal = error

    counts = kept.counts
    print(
        f"{path} holds {len(kept.questions):,} chats, {counts['new']:,} of them new; {counts['duplicates']:,} "
        f"duplicates removed, {counts['earlier']:,} requests answered before"
    )
    for reason, count in failures.most_common(10):
        log(f"{count:,} request(s) failed: {reason}")
    if stop.signal:
        raise Interrupted("The same command goes on from here.", stop.signal)
    if fatal or failures:
        raise UserError(f"{fatal or 'some requests failed'}. The same command sends only what is missing")
