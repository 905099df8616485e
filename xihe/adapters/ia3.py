"""IA3 (Liu et al., 2022): trained vectors rescale the keys, the values, and the inner channels of each MLP."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xihe.adapters.adapter import Adapter
from xihe.adapters.projections import AdaptedProjection, Projection, per_row, wrap
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM


class ScaledOutput(AdaptedProjection):
    """For keys and values."""

    def __init__(self, base: Projection) -> None:
        super().__init__(base)
        self.scale = nn.Parameter(torch.ones(self.out_features))

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        return (y * self.scale).to(y.dtype)  # in fp32: bf16 would round a scale of 1.003 back to 1

    def merged_weight(self) -> Tensor:
        return self.base.weight * self.scale[:, None]

    def merged_bias(self, bias: Tensor) -> Tensor:
        return bias * self.scale


class ScaledInput(AdaptedProjection):
    """For what enters down_proj. Each expert has its own vector."""

    def __init__(self, base: Projection) -> None:
        super().__init__(base)
        self.scale = nn.Parameter(torch.ones(*self.experts, self.in_features))

    def forward(self, x: Tensor, *ends: Tensor) -> Tensor:
        return self.base(x * per_row(self.scale, x, *ends), *ends)

    def merged_weight(self) -> Tensor:
        return self.base.weight * self.scale[..., None, :]


@dataclass(kw_only=True)
class IA3(Adapter):
    title = "IA3"

    def attach(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        wrap(model, ("k_proj", "v_proj"), ScaledOutput)
        wrap(model, ("down_proj",), ScaledInput)
        return model
