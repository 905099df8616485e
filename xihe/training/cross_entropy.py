"""Each target's loss, without ever holding all the logits in fp32.

For a small model, [targets, vocabulary] is by far the largest array of a step, and autograd would make five of them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xihe.batch import Batch

# Logits at a time. On a CPU a chunk should stay in the cache; a GPU wants few, large kernels.
_CHUNK = {"cpu": 2**21}
_LARGE_CHUNK = 2**27


class _HeadAndLoss(torch.autograd.Function):
    """The gradient of a row's loss by its logits is softmax - onehot. That is all that is kept for the way back."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, for_training: bool) -> Tensor:
        rows = max(1, _CHUNK.get(states.device.type, _LARGE_CHUNK) // len(weight))
        losses, slopes = [], []
        for chunk, wanted in zip(states.split(rows), targets[:, None].split(rows), strict=True):
            logits = chunk @ weight.T
            log_probs = logits.log_softmax(dim=1, dtype=torch.float32).gather(1, wanted)
            losses.append(-log_probs[:, 0])
            if for_training:  # p - 1 is taken in fp32, since a sure answer's would round to nothing
                probs = logits.softmax(dim=1, dtype=logits.dtype)
                slopes.append(probs.scatter_(1, wanted, log_probs.expm1().to(logits.dtype)))
        ctx.save_for_backward(states, weight, *slopes)
        ctx.rows = rows
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        states, weight, *slopes = ctx.saved_tensors
        scale = grads[0][:, None]  # applied to the narrow side of each product
        by_states = torch.cat([slope @ weight for slope in slopes]) * scale
        if not ctx.needs_input_grad[1]:
            return by_states, None, None, None
        by_weight = torch.zeros_like(weight, dtype=torch.float32)
        for slope, chunk in zip(slopes, (states * scale).to(states.dtype).split(ctx.rows), strict=True):
            by_weight += slope.T @ chunk
        return by_states, by_weight, None, None


def token_losses(model: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """[targets] the cross-entropy of each, in fp32; and each sample's MoE balance loss."""
    if not hasattr(model, "head_weight"):  # a transformers model
        logits, balance = model(batch.input_ids, batch.lengths, logits_at=batch.target_at)
        return F.cross_entropy(logits.float(), batch.targets, reduction="none"), balance
    states, balance = model(batch.input_ids, batch.lengths, logits_at=batch.target_at, head=False)
    weight = model.head_weight.to(states.dtype)
    return _HeadAndLoss.apply(states, weight, batch.targets, torch.is_grad_enabled()), balance
