"""Prompt tuning (Lester et al., 2021): trained embeddings go through the model before each sample's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xihe.adapters.adapter import VirtualTokens
from xihe.data.tokenizer import Tokenizer
from xihe.model import KVCache, XiheForCausalLM, to_device


class Prompted(XiheForCausalLM):
    """Callers see their own tokens only: the prompt has no logits, and uses none of the capacity that they ask for."""

    def __init__(self, base: XiheForCausalLM, first_tokens: Tensor) -> None:
        nn.Module.__init__(self)  # take over the base's layers instead of making new ones
        vars(self).update({name: value for name, value in vars(base).items() if not name.startswith("_")})
        for name, child in base.named_children():
            self.add_module(name, child)
        self.embeddings = nn.Parameter(base.embed_tokens(first_tokens).to(base.norm.weight.dtype))  # [P, hidden]

    def prompt(self) -> Tensor:
        return self.embeddings

    def new_cache(self, rows: int, capacity: int) -> KVCache:
        return super().new_cache(rows, capacity + len(self.embeddings))

    def run_layers(
        self,
        x: Tensor,
        lengths: Sequence[int] | None = None,
        cache: KVCache | None = None,
        at: Tensor | None = None,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        shape, x = x.shape[:-1], x.flatten(0, -2)
        lengths = lengths or [shape[-1]] * (len(x) // shape[-1])
        # A row of a cache gets the prompt once, with its first tokens.
        filled = [0] * len(lengths) if cache is None else cache.filled
        added = [len(self.embeddings) if new and not old else 0 for new, old in zip(lengths, filled, strict=True)]
        if not any(added):
            return super().run_layers(x.unflatten(0, shape), lengths, cache, at)

        # Each real token moves right by all the virtual ones before it.
        moved_to = torch.arange(len(x)) + torch.tensor(added).cumsum(0).repeat_interleave(torch.tensor(lengths))
        if input_ids is not None and input_ids.is_cpu:  # the virtual tokens are the same in every sample
            input_ids = torch.full((len(x) + sum(added),), -1).index_copy(0, moved_to, input_ids.flatten().long())
        moved_to, prompt, samples = to_device(moved_to, x.device), self.prompt(), x.split(list(lengths))
        x = torch.cat([part for extra, sample in zip(added, samples, strict=True) for part in (prompt[:extra], sample)])
        lengths = [extra + length for extra, length in zip(added, lengths, strict=True)]
        hidden, balance = super().run_layers(x, lengths, cache, moved_to if at is None else moved_to[at], input_ids)
        return hidden.unflatten(0, shape) if at is None else hidden, balance


@dataclass(kw_only=True)
class PromptTuning(VirtualTokens):
    title = "Prompt"

    def attach(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        return Prompted(model, self.first_tokens(tokenizer))
