"""LoRA (Hu et al., 2021): y = W x + (alpha / rank) B A x, where only the thin matrices A and B are trained."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xihe.adapters.adapter import Adapter
from xihe.adapters.projections import PROJECTIONS, AdaptedProjection, Projection, project, wrap
from xihe.base.errors import UserError
from xihe.base.flags import Flags, option
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM


class LoRAProjection(AdaptedProjection):
    """Each expert has its own A and B."""

    def __init__(self, base: Projection, rank: int, alpha: float, dropout: float) -> None:
        super().__init__(base)
        bound = self.in_features**-0.5
        self.A = nn.Parameter(torch.empty(*self.experts, rank, self.in_features).uniform_(-bound, bound))
        self.B = nn.Parameter(torch.zeros(*self.experts, self.out_features, rank))  # so training starts at the base
        self.scale = alpha / rank
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, *ends: Tensor) -> Tensor:
        a: Tensor = self.A
        b: Tensor = self.B * self.scale
        if not ends:  # the second product adds itself to the base's output
            y = self.base(x)
            return y.addmm_(project(self.dropout(x), a), b.to(y.dtype).T)
        if extra := -b.size(-1) % 8:  # grouped_mm needs sizes in multiples of 8; zeros change nothing
            a, b = F.pad(a, (0, 0, 0, extra)), F.pad(b, (0, extra))
        return self.base(x, *ends) + project(project(self.dropout(x), a, *ends), b, *ends)

    def merged_weight(self) -> Tensor:
        return self.base.weight + self.scale * self.B @ self.A


@dataclass(kw_only=True)
class LoRASettings(Flags):
    lora_rank: int = option(8, "rank of each update", at_least=1, at_most=1024)
    lora_alpha: float = option(16.0, "each update is scaled by alpha / rank", above=0)
    lora_dropout: float = option(0.0, "on each update's input", at_least=0, below=1)
    target_modules: str = option("all", "projections to adapt, with commas, such as q_proj,v_proj")

    def named_targets(self) -> list[str]:
        """Empty for all."""
        names = self.target_modules.replace(",", " ").split()
        if not names:
            raise UserError("--target_modules is empty. Name some projections, or all")
        return [] if names == ["all"] else names


@dataclass(kw_only=True)
class LoRA(LoRASettings, Adapter):
    title = "LoRA"

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := set(self.named_targets()) - set(PROJECTIONS):
            raise UserError(f"there is no projection {min(unknown)}. --target_modules takes {','.join(PROJECTIONS)}")

    @property
    def targets(self) -> list[str]:
        return self.named_targets() or list(PROJECTIONS)

    def attach(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        wrap(model, self.targets, lambda base: LoRAProjection(base, self.lora_rank, self.lora_alpha, self.lora_dropout))
        return model
