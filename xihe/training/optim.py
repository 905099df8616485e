"""Muon for hidden matrices, AdamW for the rest, and the step that drives both from one learning rate."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xihe.data.batch import in_batches
from xihe.training.options import TrainOptions
from xihe.training.parallel import full_tensor, shard_like

# Muon's step is this multiple of --learning_rate, so that a learning rate that suits AdamW suits Muon too.
MUON_SCALE = 5.0
_VALUES_AT_ONCE = 2**25  # the iteration holds several copies of them, in full even under FSDP


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32, steps: int = 5) -> Tensor:
    """Push every singular value of each matrix in [N, rows, columns] towards 1, by Newton-Schulz iteration."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # so that x @ x.mT is the smaller square
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)  # an idle expert's zeros stay zeros
    x = x.to(dtype, memory_format=torch.contiguous_format)
    a, b, c = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic: each value s becomes a s + b s^3 + c s^5
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is made orthogonal. Stacked experts count as one matrix each."""

    def __init__(
        self, params: Any, lr: float, weight_decay: float, momentum: float = 0.9, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.dtype = dtype  # of the iteration

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)  # equal shapes share one batched iteration
            for weight in group["params"]:
                by_shape[weight.shape].append(weight)
            for shape, alike in by_shape.items():
                for weights in in_batches(alike, max(1, _VALUES_AT_ONCE // shape.numel())):
                    self._update(weights, group)

    def _update(self, weights: Sequence[Tensor], group: dict[str, Any]) -> None:
        directions = torch.stack([full_tensor(self._direction(weight, group["momentum"])) for weight in weights])
        updates = orthogonalize(directions.flatten(0, -3), self.dtype).reshape(directions.shape)
        rate = group["lr"] * MUON_SCALE * math.sqrt(max(1, directions.size(-2) / directions.size(-1)))
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(shard_like(weight, update), alpha=rate)

    def _direction(self, weight: Tensor, momentum: float) -> Tensor:
        state = self.state[weight]
        if not state:
            state["average"] = torch.zeros_like(weight)
        assert weight.grad is not None
        return weight.grad.lerp(state["average"].lerp_(weight.grad, 1 - momentum), momentum)


class Optimizer:
    """AdamW and Muon as one optimizer, with the loss scaler that fp16 needs. `dtype` is that of autocast."""

    def __init__(
        self, named: Iterable[tuple[str, nn.Parameter]], options: TrainOptions, device: torch.device, dtype: torch.dtype
    ) -> None:
        trained = {name: weight for name, weight in named if weight.requires_grad}
        hidden = [weight for name, weight in trained.items() if name.endswith("_proj.weight")]
        tables = ("embed_tokens.weight", "lm_head.weight")  # a row for each token
        embeddings = [weight for name, weight in trained.items() if name.endswith(tables)]
        rest = [weight for name, weight in trained.items() if not name.endswith(("_proj.weight", *tables))]
        muon, rate = options.optimizer == "muon", options.learning_rate
        groups: list[dict[str, Any]] = [
            {"params": [] if muon else hidden, "weight_decay": options.weight_decay},
            {"params": rest},
        ]
        for weight in embeddings:  # they start smaller in a wider model, and so move by less
            scale = options.embedding_lr_scale * math.sqrt(256 / weight.size(1)) if muon else 1.0
            groups.append({"params": [weight], "scale": scale, "weight_decay": options.embedding_decay / scale})
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
        ]
        if muon and hidden:
            self.optimizers.append(Muon(hidden, rate, options.weight_decay, dtype=dtype))
        self.weights, self.options, self.dtype = list(trained.values()), options, dtype
        # The usual first scale, 2**16, overflows on small batches, and a short run would lose its first updates.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=dtype == torch.float16)

    def hold_still(self) -> None:
        """For timing: steps do all their work, at a learning rate of zero."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["scale"] = 0.0

    def unscale(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)

    def step(self, learning_rate: float, skip: bool = False) -> None:
        """`skip` is one decision for both optimizers, where scaler.step would let each decide alone."""
        for optimizer in [] if skip else self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("scale", 1.0)
            optimizer.step()
        self.scaler.update()

    def overflow_is_expected(self) -> bool:
        """fp16's scaler finds its scale by overflowing now and then. Below a scale of 1, the fault is real."""
        return self.scaler.is_enabled() and self.scaler.get_scale() >= 1

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [optimizer.state_dict() for optimizer in self.optimizers], "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["parts"], strict=True):
            optimizer.load_state_dict(saved)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
