"""Prefix tuning (Li and Liang, 2021): in every layer, trained keys and values stand before each sample's own."""

from dataclasses import dataclass

import torch
from torch import nn

from xihe.adapters.adapter import VirtualTokens
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM


@dataclass(kw_only=True)
class PrefixTuning(VirtualTokens):
    """The prefix never enters the KV cache, so it works alike with and without one."""

    title = "Prefix"

    def attach(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        cache = model.new_cache(1, self.num_virtual_tokens)
        model(self.first_tokens(tokenizer), cache=cache)
        model.prefix = nn.Parameter(torch.cat([cache.keys, cache.values], dim=1))  # [layers, 2, kv heads, P, D]
        return model
