"""Prompt tuning (Lester et al., 2021): trained embeddings go through the model before each sample's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xihe.adapters.virtual import ModelWrapper, VirtualTokens
from xihe.interfaces import LanguageModel
from xihe.tokenizer import Tokenizer


class Prompted(ModelWrapper):
    """Callers see their own tokens only: the prompt has no logits, and uses none of the capacity that they ask for."""

    def __init__(self, base: Any, first_tokens: Tensor) -> None:
        super().__init__(base)
        self.embeddings = nn.Parameter(base.embed_tokens(first_tokens))  # [P, hidden]

    def prompt(self) -> Tensor:
        return self.embeddings

    def new_cache(self, rows: int, capacity: int) -> Any:
        return self.base.new_cache(rows, capacity + len(self.embeddings))

    def forward(
        self,
        input_ids: Tensor,
        lengths: Sequence[int],
        *,
        cache: Any = None,
        logits_at: Tensor | None = None,
        head: bool = True,
    ) -> Any:
        # A row of a cache gets the prompt once, with its first tokens.
        filled = [0] * len(lengths) if cache is None else cache.filled
        added = [len(self.embeddings) if new and not old else 0 for new, old in zip(lengths, filled, strict=True)]
        if not any(added):
            return self.base(input_ids, lengths, cache=cache, logits_at=logits_at, head=head)

        prompt, samples = self.prompt(), self.base.embed_tokens(input_ids).split(list(lengths))
        x = torch.cat([part for extra, sample in zip(added, samples, strict=True) for part in (prompt[:extra], sample)])
        # Each real token has moved right by all the virtual ones before it.
        moved_to = torch.arange(len(input_ids)) + torch.tensor(added).cumsum(0).repeat_interleave(torch.tensor(lengths))
        moved_to = moved_to.to(x.device)
        return self.base(
            inputs_embeds=x,
            head=head,
            lengths=[extra + length for extra, length in zip(added, lengths, strict=True)],
            cache=cache,
            logits_at=moved_to if logits_at is None else moved_to[logits_at],
        )


@dataclass(kw_only=True)
class PromptTuning(VirtualTokens):
    title = "Prompt"

    def attach(self, model: LanguageModel, tokenizer: Tokenizer) -> LanguageModel:
        return Prompted(model, self.first_tokens(tokenizer))
