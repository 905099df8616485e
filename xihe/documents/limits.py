"""What a document may cost, and the error for one that cannot be read."""

MAX_FILE_BYTES = 200_000_000
MAX_UNPACKED_BYTES = 300_000_000
MAX_PIXELS = 80_000_000  # an A4 page at 600 dpi has 35 million


class Unreadable(Exception):
    """A file, or one page of it, is left out. The message gives the cause and, where there is one, the fix."""


def require_within(amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise Unreadable(f"too large: {amount:,} {unit}, and the limit is {limit:,}")
