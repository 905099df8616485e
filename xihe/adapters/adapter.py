"""An adapter is its settings, plus how it attaches to a frozen model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from xihe.base.errors import UserError
from xihe.base.flags import Flags
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM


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
