"""Files of tensors, and which weights a run saves: all of a model's, or only its adapter's."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xihe.base.errors import UserError
from xihe.base.files import atomic_write

_MAPPED_BYTES = 1 << 28


def load_tensors(path: Path, mmap: bool = False) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"{path} is damaged, or is not a Xihe file ({type(error).__name__})") from None


def stream_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """A state dict's tensors in the order of their names, mapped from the file. Copy those that you keep.

    The file is mapped anew now and then, since pages that were read count as memory until it is unmapped.
    """
    before, tensors, size = path.stat(), load_tensors(path, mmap=True), 0
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise UserError(f"{path} does not hold a model's weights")
    for name in sorted(tensors):
        if size > _MAPPED_BYTES:
            tensors, size = load_tensors(path, mmap=True), 0
            if path.stat().st_mtime_ns != before.st_mtime_ns:
                raise UserError(f"{path} was replaced while it was being read. Try again")
        size += tensors[name].nbytes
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
    """Of the values in a state dict or its file, so that it outlives any change in how they are stored."""
    digest = hashlib.sha256()
    for name, tensor in stream_tensors(weights) if isinstance(weights, Path) else sorted(weights.items()):
        digest.update(name.encode())
        for part in tensor.detach().flatten().split(1 << 20):
            digest.update(part.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
