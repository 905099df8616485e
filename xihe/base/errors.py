"""The errors that are shown as a message, not as a traceback."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# safetensors, NumPy and torch each wrap the system's error in one of their own, or keep only its words.
_NO_ROOM = re.compile(
    r"No space left on device|quota exceeded|File too large|not enough space on the disk"
    r"|\d+ requested and \d+ written|file write failed|unexpected pos \d+ vs \d+|iostream error"
)


class UserError(Exception):
    """Something the user can fix. The message names the place, the cause and the fix."""


class DiskFull(UserError, OSError):
    """A write found no room."""


@contextmanager
def explain_full_disk(path: Path) -> Iterator[None]:
    """Where these are nested, the outermost names the path: the inner ones are its parts or drafts."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # torch's CheckpointException is no Exception
        is_explained = isinstance(error, UserError) and not isinstance(error, DiskFull)
        if is_explained or not _NO_ROOM.search("".join(traceback.format_exception(error, limit=0))):
            raise
        raise DiskFull(
            f"no space to write {path}: the disk is full, or a size limit was reached. What was saved before is "
            "unchanged. Make room, and run the command again"
        ) from error
