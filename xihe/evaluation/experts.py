"""How evenly a MoE's routers spread tokens over the experts."""

from typing import Any

import torch
from torch import Tensor, nn

from xihe.interfaces import LanguageModel


class ExpertLoad:
    """Counts, from now on, the rows that each layer hands to each expert. A Dense model has no such layers."""

    def __init__(self, model: LanguageModel) -> None:
        layers: list[Any] = [getattr(module, "experts", None) for module in model.modules()]
        layers = [experts for experts in layers if isinstance(experts, nn.Module)]
        self.counts = torch.zeros(len(layers), model.config.num_routed_experts, dtype=torch.float64)
        for counts, experts in zip(self.counts, layers, strict=True):

            def count(_: Any, inputs: tuple[Tensor, Tensor], counts: Tensor = counts) -> None:
                ends = inputs[1].cpu()  # where each expert's rows stop
                counts += ends.diff(prepend=ends.new_zeros(1))

            experts.register_forward_pre_hook(count)

    def shares(self) -> list[list[float]]:
        """[layers][experts]; a layer's add up to 1."""
        return (self.counts / self.counts.sum(dim=1, keepdim=True)).tolist()
