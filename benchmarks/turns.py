"""Run commands in turns, so that each has the whole machine and all meet the same drift in its speed.

A command runs until it logs a step, and is then stopped while the others make theirs. Its clock counts only its own
turns. Each has a process of its own, with its own allocator and peak memory, as it would have with a user.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise

from xihe import ROOT
from xihe.base.devices import linux_peak_memory
from xihe.base.errors import UserError


class Runner:
    def __init__(self, arguments: Sequence[object], environment: Mapping[str, str]) -> None:
        self.command = [sys.executable, *map(str, arguments)]
        self.environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
        self.process: subprocess.Popen[str] | None = None
        self.lines: list[tuple[float, str]] = []  # what it wrote, and when by its own clock
        self.clock = 0.0
        self.peak_bytes = 0

    def take_turn(self) -> bool:
        """Returns whether it has more to do."""
        began = time.perf_counter() - self.clock
        if self.process is None:
            self.process = subprocess.Popen(
                self.command, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
            )
        else:
            os.kill(self.process.pid, signal.SIGCONT)
        for line in self.process.stdout or []:
            self.clock = time.perf_counter() - began
            self.lines.append((self.clock, line.rstrip()))
            if line.startswith("step "):
                os.kill(self.process.pid, signal.SIGSTOP)
                self.peak_bytes = max(self.peak_bytes, linux_peak_memory(self.process.pid) or 0)
                return True
        if code := self.process.wait():
            end = "was killed, as happens when memory runs out" if code == -signal.SIGKILL else f"ended with {code}"
            raise UserError("\n".join([f"{' '.join(self.command)} {end}:", *(line for _, line in self.lines[-12:])]))
        return False

    def end(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()

    def found(self, pattern: str) -> list[tuple[float, str]]:
        """The time of each line that matches, and the pattern's group in it."""
        return [(at, match[1]) for at, line in self.lines if (match := re.search(pattern, line))]

    def steps(self) -> list[tuple[float, int]]:
        return [(at, int(step)) for at, step in self.found(r"^step (\d+)")]

    def step_seconds(self, warm_up: int) -> list[float]:
        """The time per step between log lines, after the first `warm_up` lines."""
        return [(end - start) / (last - first) for (start, first), (end, last) in pairwise(self.steps()[warm_up - 1 :])]


def in_turns(commands: Mapping[str, Sequence[object]], **environment: str) -> dict[str, Runner]:
    """`commands` are arguments for Python."""
    runners = {name: Runner(arguments, environment) for name, arguments in commands.items()}
    with ExitStack() as stack:
        for runner in runners.values():
            stack.callback(runner.end)  # a stopped process would not hear Ctrl-C
        unfinished = list(runners.values())
        while unfinished:
            unfinished = [runner for runner in unfinished if runner.take_turn()]
    return runners
