"""An adapter is its settings, plus how it attaches to a frozen model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import cycle, islice
from typing import ClassVar

import torch
from torch import Tensor

from xihe.base.errors import UserError
from xihe.base.flags import Flags, option
from xihe.data.records import Chat, Turn
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM

VIRTUAL_TOKEN_TEXT = "You are a helpful assistant. 你是一个乐于助人的助手。"


@dataclass(kw_only=True)
class Adapter(Flags, ABC):
    """A subclass's fields are its script's flags, and are stored with its weights."""

    title: ClassVar[str]  # in file names. In lower case it is the --peft_method, and names the folder
    why_not_mergeable: ClassVar[str] = ""

    def apply(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        """Freeze `model` and return it adapted. From here on, the adapter's weights are those that need gradients."""
        for weight in model.parameters():
            weight.requires_grad_(False)
        adapted = self.attach(model, tokenizer)
        adapted.train(model.training)
        return adapted

    @abstractmethod
    def attach(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        """Add the trainable weights: in place, or in a subclass that takes over the model's layers."""

    def check_mergeable(self) -> None:
        if self.why_not_mergeable:
            raise UserError(
                f"{self.title} cannot be merged or exported: {self.why_not_mergeable}.\n"
                "It works in chat.py and eval_model.py. LoRA, QLoRA and IA3 can be merged."
            )


@dataclass(kw_only=True)
class VirtualTokenSettings(Flags):
    num_virtual_tokens: int = option(16, "trained positions before every sample", at_least=1, at_most=1024)


@dataclass(kw_only=True)
class VirtualTokens(VirtualTokenSettings, Adapter):
    """What prompt tuning, P-tuning and prefix tuning share: trained positions before every sample."""

    why_not_mergeable = "its virtual tokens stand before every prompt, and no change to the weights does the same"

    def first_tokens(self, tokenizer: Tokenizer) -> Tensor:
        """Training starts from real tokens, a system turn's. Random vectors would first derail the model."""
        (turn,) = tokenizer.encode_records([Chat((Turn("system", VIRTUAL_TOKEN_TEXT),))])
        return torch.tensor(list(islice(cycle(turn.ids), self.num_virtual_tokens)))
