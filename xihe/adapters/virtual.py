"""What prompt tuning, P-tuning and prefix tuning share: trained stand-ins for tokens, before every sample."""

from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from xihe.adapters.adapter import Adapter
from xihe.base.flags import Flags, option
from xihe.data.records import Chat, Turn
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM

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


class WithVirtualTokens(XiheForCausalLM):
    """The same model, whose `hidden_states` a subclass overrides to put its virtual tokens first."""

    def __init__(self, base: XiheForCausalLM) -> None:
        nn.Module.__init__(self)  # take over the base's layers instead of making new ones
        self.config, self.gradient_checkpointing = base.config, base.gradient_checkpointing
        for name, child in base.named_children():
            self.add_module(name, child)
