"""A full disk and a damaged file, without harm to the real disk."""

from contextlib import contextmanager

import pytest


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@contextmanager
def size_limit(size):
    """The system refuses to write any file past `size` bytes, so each library fails as on a full disk."""
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def zero(path, size, inside=None):
    """Zero bytes in the middle of the file, or at the start of the content `inside` it."""
    content = path.read_bytes()
    at = content.index(inside) if inside else len(content) // 2
    assert any(content[at : at + size])
    path.write_bytes(content[:at] + bytes(size) + content[at + size :])
