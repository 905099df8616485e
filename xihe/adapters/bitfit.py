"""BitFit (Ben Zaken et al., 2021) trains biases alone. This model has none, so every projection gets one of zeros."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xihe.adapters.adapter import Adapter
from xihe.adapters.projections import PROJECTIONS, Wrapper, for_rows, wrap
from xihe.interfaces import LanguageModel
from xihe.tokenizer import Tokenizer


class BiasedProjection(Wrapper):
    def __init__(self, base: Any) -> None:
        super().__init__(base)
        self.bias = nn.Parameter(torch.zeros(*self.experts, self.out_features))

    def forward(self, x: Tensor, *ends: Tensor) -> Tensor:
        y = self.base(x, *ends)
        return (y + for_rows(self.bias, y, *ends)).to(y.dtype)


@dataclass(kw_only=True)
class BitFit(Adapter):
    title = "BitFit"
    why_not_mergeable = "it adds a bias to every projection, and the model has no biases to hold them"

    def attach(self, model: LanguageModel, tokenizer: Tokenizer) -> LanguageModel:
        wrap(model, PROJECTIONS, BiasedProjection)
        return model
