"""Finding, wrapping and merging a model's projections.

A plain projection has a weight [out, in] and is called as `proj(x)`. The experts' has [E, out, in] and is
called as `proj(x, ends)`, with the rows of x sorted by expert. The code here lets a method treat both alike.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xihe.interfaces import LanguageModel

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def project(x: Tensor, weight: Tensor, ends: Tensor | None = None) -> Tensor:
    """What a projection with this weight would give."""
    if ends is None:
        return F.linear(x, weight)
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    return F.grouped_mm(x.to(dtype), weight.to(dtype).mT, offs=ends)


def for_rows(vector: Tensor, x: Tensor, ends: Tensor | None = None) -> Tensor:
    """A projection's vector, ready to meet x. With one vector per expert, each row gets its own expert's."""
    if ends is None:
        return vector
    rows = torch.arange(len(x), device=x.device, dtype=ends.dtype)
    return vector.index_select(0, torch.searchsorted(ends, rows, right=True))


class Wrapper(nn.Module):
    """A frozen projection, and what is trained around it."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        *self.experts, self.out_features, self.in_features = base.weight.shape  # `experts` is [E], or empty

    def merged_weight(self) -> Tensor:
        """The one matrix that does the work of both, for the methods that have one."""
        raise NotImplementedError


def wrap(model: LanguageModel, names: Collection[str], wrapper: Callable[[Any], nn.Module]) -> None:
    """Put `wrapper(projection)` in the place of every projection that has one of these names."""
    for parent in [module for module in model.modules() if any(hasattr(module, name) for name in names)]:
        for name in PROJECTIONS:
            if name in names and hasattr(parent, name):
                setattr(parent, name, wrapper(getattr(parent, name)))


@torch.no_grad()
def plain_weights(model: Any, merge: bool) -> dict[str, Tensor]:
    """The state dict of an ordinary model: with the adapter merged in, or without it.

    `model` is left as it is, so asking twice cannot add an update twice.
    """
    if isinstance(model, Wrapper):
        return {"weight": model.merged_weight() if merge else model.base.weight.detach()}
    if hasattr(model, "weight"):
        return {"weight": model.weight.detach()}
    return {
        f"{name}.{key}": tensor
        for name, child in model.named_children()
        for key, tensor in plain_weights(child, merge).items()
    }
