"""The flags of pretraining. Those whose default is None are filled in by xihe/training/choices.py."""

import re
from dataclasses import dataclass, fields
from typing import Any, Literal

from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.model import XiheConfig
from xihe.training.options import EMBEDDING_HELP, TrainOptions
from xihe.training.shapes import build_config, candidate_shapes

_UNITS = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9}
_SIZES = (1e5, 1e10)


@dataclass(kw_only=True)
class PretrainOptions(TrainOptions):
    model_name: str | None = option(None, "a name for the model (default: from its size, such as Xihe-106M)")
    save_as: str = option("Base", "role to write")
    minutes: float | None = option(
        None, "choose the shape, batch and updates that do best in this time", above=0, at_most=1e6
    )
    size: str | None = option(None, "or choose them for about this many parameters, such as 100M")

    hidden_size: int = option(None, "width of the model (default: 512)", at_least=1, at_most=32768)
    num_hidden_layers: int = option(None, "number of blocks (default: 8)", at_most=1024)
    num_attention_heads: int = option(None, "query heads (default: 8)")
    num_key_value_heads: int = option(None, "key and value heads, each shared by a group (default: 2)")
    intermediate_size: int | None = option(None, "width of each MLP (default: about 8/3 of hidden_size)", at_least=1)
    tie_word_embeddings: bool = option(None, "use the embeddings as the head too (default: yes, but not for --minutes)")
    use_moe: bool = option(False, "make each MLP a mixture of experts")
    num_routed_experts: int = option(XiheConfig.num_routed_experts, "experts that the router chooses among")
    num_shared_experts: int = option(XiheConfig.num_shared_experts, "experts that every token goes through")
    num_experts_per_topk: int = option(XiheConfig.num_experts_per_topk, "routed experts per token")
    norm_topk_prob: bool = option(True, "make the chosen experts' weights sum to 1; always off for top-1")

    batch_size: int = option(None, "samples per batch, on each rank (default: 8)", at_least=1)
    accumulation_steps: int = option(None, "batches per update (default: 1)", at_least=1)
    learning_rate: float = option(None, "peak learning rate (default: 2e-3 up to width 256, less above it)", above=0)
    embedding_lr_scale: float = option(None, f"{EMBEDDING_HELP} (default: 5)", above=0)
    weight_decay: float = option(None, "of hidden matrices (default: 0.1, or more if the data repeats)", at_least=0)
    embedding_decay: float = option(None, "of embeddings (default: 0, or more if the data repeats)", at_least=0)
    embedding_init: Literal["counts", "random"] = option(None, "counts are of neighbouring tokens (default: counts)")
    length_ramp: bool = option(None, "begin on short pieces of the samples (default: yes)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None and not _SIZES[0] <= self.parameters <= _SIZES[1]:
            raise UserError(f"--size must be from 100K to 10B parameters, such as 26M or 1.5B, not {self.size!r:.40}")

    @property
    def parameters(self) -> float:
        """What --size asks for, or 0."""
        found = re.fullmatch(r"(\d+\.?\d*)\s*([KMB]?)", (self.size or "").strip().upper())
        return float(found[1]) * _UNITS[found[2]] if found else 0

    @property
    def is_sized(self) -> bool:
        return bool(self.minutes or self.size)

    def shapes(self, vocab_size: int) -> list[XiheConfig]:
        """The shapes that the flags allow. An untied head costs parameters but no time, so --minutes takes one."""
        given = {"vocab_size": vocab_size, "tie_word_embeddings": bool(self.size or not self.minutes)}
        given |= self.given_shape()
        return candidate_shapes(given) if self.is_sized else [build_config(given)]

    def given_shape(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name, None) for field in fields(XiheConfig)}
        return {name: value for name, value in values.items() if value is not None}
