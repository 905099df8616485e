"""When the running command began, which is where --minutes counts from."""

import time

_began = time.perf_counter()


def start_command(seconds_ago: float = 0.0) -> None:
    global _began
    _began = time.perf_counter() - seconds_ago


def command_seconds() -> float:
    return time.perf_counter() - _began
