"""BitFit (Ben Zaken et al., 2021) trains biases alone. Ours have few or none, so each projection gets a new one."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xihe.adapters.adapter import Adapter
from xihe.adapters.projections import PROJECTIONS, AdaptedProjection, Projection, per_row, wrap
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM


class BiasedProjection(AdaptedProjection):
    def __init__(self, base: Projection) -> None:
        super().__init__(base)
        self.bias = nn.Parameter(torch.zeros(*self.experts, self.out_features))

    def forward(self, x: Tensor, *ends: Tensor) -> Tensor:
        y = self.base(x, *ends)
        return (y + per_row(self.bias, y, *ends)).to(y.dtype)


@dataclass(kw_only=True)
class BitFit(Adapter):
    title = "BitFit"
    why_not_mergeable = "it adds a bias to every projection, and the stock models have no place for them all"

    def attach(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        wrap(model, PROJECTIONS, BiasedProjection)
        return model
