"""Files of tensors, and which weights a run saves: all of a model's, or only its adapter's."""

import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from xihe.base.errors import UserError
from xihe.base.files import atomic_write

_MAPPED_BYTES = 1 << 28


class Fingerprint:
    """Of the values of tensors, so that it outlives any change in how they are stored."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def add(self, name: str, tensor: Tensor) -> None:
        self._digest.update(name.encode())
        for part in tensor.detach().flatten().split(1 << 20):
            self._digest.update(part.float().cpu().contiguous().numpy().data)

    def __str__(self) -> str:
        return self._digest.hexdigest()[:16]


def verify_checksums(file: IO[bytes]) -> None:
    """torch.save writes a zip archive with a CRC for each tensor, but torch.load never looks at them."""
    if file.read(1) == b"\x80":  # a bare pickle, as torch wrote before 1.6, has none
        return
    with zipfile.ZipFile(file) as archive:
        has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to leave them at zero
        if has_checksums and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(damaged)


@contextmanager
def _explain_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"{path} is damaged, or is not a Xihe file ({type(error).__name__})") from None


def check_file(path: Path) -> None:
    with _explain_damage(path), path.open("rb") as file:
        verify_checksums(file)


def is_intact(path: Path) -> bool:
    """False also for a file that is not there."""
    try:
        check_file(path)
    except UserError:
        return False
    return True


def load_tensors(path: Path) -> dict[str, Any]:
    check_file(path)
    with _explain_damage(path):
        return torch.load(path, map_location="cpu", weights_only=True)


def map_tensors(path: Path) -> dict[str, Any]:
    """For a look at names, shapes and settings. The tensors are neither read nor checked."""
    with _explain_damage(path):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def stream_tensors(path: Path, fingerprint: Fingerprint | None = None) -> Iterator[tuple[str, Tensor]]:
    """A state dict's tensors in the order of their names, mapped from the file. Copy those that you keep.

    The file is mapped anew now and then, since pages that were read count as memory until it is unmapped.
    """
    check_file(path)
    before, tensors, size = path.stat(), map_tensors(path), 0
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise UserError(f"{path} does not hold a model's weights")
    for name in sorted(tensors):
        if size > _MAPPED_BYTES:
            tensors, size = map_tensors(path), 0
            if path.stat().st_mtime_ns != before.st_mtime_ns:
                raise UserError(f"{path} was replaced while it was being read. Try again")
        size += tensors[name].nbytes
        if fingerprint:
            fingerprint.add(name, tensors[name])
        yield name, tensors[name]


def save_tensors(path: Path, tensors: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        torch.save(tensors, file)


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def load_trained_weights(model: nn.Module, saved: dict[str, Tensor]) -> None:
    """Strictly: a missing, extra or misshapen tensor is a ValueError."""
    weights = trained_weights(model)
    wanted, given = ({(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (weights, saved))
    if wanted != given:
        raise ValueError(f"{min(wanted ^ given)[0]} is missing, extra or of another shape")
    for name, weight in weights.items():
        weight.copy_(saved[name])


def weights_fingerprint(weights: dict[str, Tensor] | Path) -> str:
    """Of a state dict or its file."""
    fingerprint = Fingerprint()
    for name, tensor in stream_tensors(weights) if isinstance(weights, Path) else sorted(weights.items()):
        fingerprint.add(name, tensor)
    return str(fingerprint)
