"""Files of tensors, and which weights a run saves: all of a model's, or only its adapter's."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xihe.base.errors import UserError
from xihe.base.files import atomic_write


def load_tensors(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"{path} is damaged, or is not a Xihe file ({type(error).__name__})") from None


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


def weights_fingerprint(weights: dict[str, Tensor]) -> str:
    """Of the values, not of a file, so that it outlives any change in how they are stored."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
