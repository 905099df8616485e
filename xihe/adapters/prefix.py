"""Prefix tuning (Li and Liang, 2021): in every layer, trained keys and values stand before each sample's own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xihe.adapters.virtual import ModelWrapper, VirtualTokens
from xihe.interfaces import LanguageModel
from xihe.tokenizer import Tokenizer


class Prefixed(ModelWrapper):
    """The prefix is an input of the model and never enters the KV cache, so it works alike with and without one."""

    def __init__(self, base: Any, first_tokens: Tensor) -> None:
        super().__init__(base)
        cache = base.new_cache(1, len(first_tokens))
        base(first_tokens, cache=cache)
        self.prefix = nn.Parameter(torch.cat([cache.keys, cache.values], dim=1))  # [layers, 2, kv heads, P, D]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.base(*args, prefix_kv=self.prefix, **kwargs)


@dataclass(kw_only=True)
class PrefixTuning(VirtualTokens):
    title = "Prefix"

    def attach(self, model: LanguageModel, tokenizer: Tokenizer) -> LanguageModel:
        return Prefixed(model, self.first_tokens(tokenizer))
