"""What the machinery needs from the models and data sets that the scripts hand to it."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from xihe.batch import Batch


class Samples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Sequence[int]) -> Batch: ...

    def count(self, indices: Sequence[int]) -> int:
        """What these samples' summed loss is divided by. Known without reading them, so ranks need not confer."""

    def summary(self) -> dict[str, Any]:
        """Counts (`kind` and `tokens` among them) and a `fingerprint` of exactly what would be trained on."""


class Decoder(Protocol):
    """All that generation needs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def new_cache(self, rows: int, capacity: int) -> Any: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...


class LanguageModel(Decoder, Protocol):
    """An nn.Module that is called as model.py's XiheForCausalLM is."""

    config: Any
    gradient_checkpointing: bool
    training: bool

    def compilable_parts(self) -> list[nn.Module]: ...
    def modules(self) -> Iterator[nn.Module]: ...
    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> Any: ...
    def train(self, mode: bool = True) -> Any: ...
    def to(self, device: torch.device) -> Any: ...
