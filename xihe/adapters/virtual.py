"""What prompt tuning, P-tuning and prefix tuning share: trained stand-ins for tokens, before every sample."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from xihe.adapters.adapter import Adapter
from xihe.cli import Flags, option
from xihe.data.records import Chat, Turn
from xihe.tokenizer import Tokenizer

OPENING = "You are a helpful assistant. 你是一个乐于助人的助手。"


@dataclass(kw_only=True)
class VirtualTokenSettings(Flags):
    num_virtual_tokens: int = option(16, "trained positions before every sample", at_least=1, at_most=1024)


@dataclass(kw_only=True)
class VirtualTokens(VirtualTokenSettings, Adapter):
    why_not_mergeable = "its virtual tokens stand before every prompt, and no change to the weights does the same"

    def first_tokens(self, tokenizer: Tokenizer) -> Tensor:
        """Training starts from real tokens, a system turn's. Random vectors would first derail the model."""
        (turn,) = tokenizer.encode_records([Chat((Turn("system", OPENING),))])
        return torch.tensor(list(islice(cycle(turn.ids), self.num_virtual_tokens)))


class ModelWrapper(nn.Module):
    """Stands in for the model that it holds."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base, self.config = base, base.config

    @property
    def gradient_checkpointing(self) -> bool:
        return self.base.gradient_checkpointing

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, on: bool) -> None:
        self.base.gradient_checkpointing = on

    @property
    def head_weight(self) -> Tensor:
        return self.base.head_weight

    def new_cache(self, rows: int, capacity: int) -> Any:
        return self.base.new_cache(rows, capacity)

    def compilable_parts(self) -> list[nn.Module]:
        return self.base.compilable_parts()
