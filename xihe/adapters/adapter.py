"""An adapter is its settings, plus how it attaches to a frozen model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from xihe.cli import Flags
from xihe.errors import UserError
from xihe.interfaces import LanguageModel
from xihe.tokenizer import Tokenizer


@dataclass(kw_only=True)
class Adapter(Flags, ABC):
    """A subclass's fields are its script's flags, and are stored with its weights."""

    title: ClassVar[str]  # in file names. In lower case it is the --peft_method, and names the folder
    why_not_mergeable: ClassVar[str] = ""

    def apply(self, model: LanguageModel, tokenizer: Tokenizer) -> LanguageModel:
        """Freeze `model` and return it adapted. From here on, the adapter's weights are those that need gradients."""
        for weight in model.parameters():
            weight.requires_grad_(False)
        adapted = self.attach(model, tokenizer)
        adapted.train(model.training)
        return adapted

    @abstractmethod
    def attach(self, model: LanguageModel, tokenizer: Tokenizer) -> LanguageModel:
        """Add the trainable weights: in place, or in a wrapper that is called as `model` is."""

    def check_mergeable(self) -> None:
        if self.why_not_mergeable:
            raise UserError(
                f"{self.title} cannot be merged or exported: {self.why_not_mergeable}.\n"
                "It works in chat.py and eval_model.py. LoRA, QLoRA and IA3 can be merged."
            )
