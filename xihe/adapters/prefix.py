"""Prefix tuning (Li and Liang, 2021): in every layer, trained keys and values stand before each sample's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xihe.adapters.virtual import VirtualTokens, WithVirtualTokens
from xihe.data.tokenizer import Tokenizer
from xihe.model import KVCache, XiheForCausalLM


class Prefixed(WithVirtualTokens):
    """The prefix is an input of the model and never enters the KV cache, so it works alike with and without one."""

    def __init__(self, base: XiheForCausalLM, first_tokens: Tensor) -> None:
        super().__init__(base)
        cache = base.new_cache(1, len(first_tokens))
        base(first_tokens, cache=cache)
        self.prefix = nn.Parameter(torch.cat([cache.keys, cache.values], dim=1))  # [layers, 2, kv heads, P, D]

    def hidden_states(
        self,
        input_ids: Tensor,
        lengths: Sequence[int] | None = None,
        *,
        cache: KVCache | None = None,
        at: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return self.run_layers(self.embed_tokens(input_ids), lengths, cache, at, self.prefix)


@dataclass(kw_only=True)
class PrefixTuning(VirtualTokens):
    title = "Prefix"

    def attach(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        return Prefixed(model, self.first_tokens(tokenizer))
