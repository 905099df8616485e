"""Finding, wrapping and merging a model's projections.

A plain projection has a weight [out, in] and is called as `proj(x)`. The experts' has [E, out, in] and is
called as `proj(x, ends)`, with the rows of x sorted by expert. The code here lets a method treat both alike.
"""

from collections.abc import Callable, Collection
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xihe.model import XiheForCausalLM, grouped_linear, to_device

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class Projection(Protocol):
    """A Linear, a GroupedLinear, or QLoRA's 4-bit form of either."""

    @property
    def weight(self) -> Tensor: ...
    def __call__(self, x: Tensor, *ends: Tensor) -> Tensor: ...


def project(x: Tensor, weight: Tensor, ends: Tensor | None = None) -> Tensor:
    """What a projection with this weight would give."""
    return F.linear(x, weight) if ends is None else grouped_linear(x, weight, ends)


def per_row(vector: Tensor, x: Tensor, ends: Tensor | None = None) -> Tensor:
    """A bias or scale that broadcasts over x. With one vector per expert, each row gets its own expert's."""
    if ends is None:
        return vector
    rows = torch.arange(len(x), device=x.device, dtype=ends.dtype)
    return vector.index_select(0, torch.searchsorted(to_device(ends, x.device), rows, right=True))


class AdaptedProjection(nn.Module):
    """A frozen projection, and what is trained around it."""

    def __init__(self, base: Projection) -> None:
        super().__init__()
        self.base = base
        shape: torch.Size = getattr(base, "shape", None) or base.weight.shape  # a 4-bit weight is slow to make
        *self.experts, self.out_features, self.in_features = shape  # `experts` is [E], or empty

    def merged_weight(self) -> Tensor:
        """The one matrix that does the work of both, for the methods that have one."""
        raise NotImplementedError

    def merged_bias(self, bias: Tensor) -> Tensor:
        """What becomes of the base's bias, if it has one."""
        return bias


def wrap(model: XiheForCausalLM, names: Collection[str], wrapper: Callable[[Projection], nn.Module]) -> None:
    """Put `wrapper(projection)` in the place of every projection that has one of these names."""
    for parent in [module for module in model.modules() if any(hasattr(module, name) for name in names)]:
        for name in PROJECTIONS:
            if name in names and hasattr(parent, name):
                setattr(parent, name, wrapper(getattr(parent, name)))


@torch.no_grad()
def plain_weights(model: nn.Module, merge: bool) -> dict[str, Tensor]:
    """The state dict of an ordinary model: with the adapter merged in, or without it.

    `model` is left as it is, so asking twice cannot add an update twice.
    """
    base = model.base if isinstance(model, AdaptedProjection) else model
    if (weight := getattr(base, "weight", None)) is not None:
        bias = getattr(base, "bias", None)
        if merge and isinstance(model, AdaptedProjection):
            weight, bias = model.merged_weight(), None if bias is None else model.merged_bias(bias)
        return {"weight": weight.detach()} | ({} if bias is None else {"bias": bias.detach()})
    return {
        f"{name}.{key}": tensor
        for name, child in model.named_children()
        for key, tensor in plain_weights(child, merge).items()
    }
