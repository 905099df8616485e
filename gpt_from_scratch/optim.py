"""The training step: gradient accumulation, clipping, AdamW and the learning rate schedule."""

import math
from collections.abc import Sequence
from typing import Any

from gpt_from_scratch.backend import backend_of
from gpt_from_scratch.model import GPT, Batch, Params
from xihe.base.errors import UserError

BETA1, BETA2, EPSILON = 0.9, 0.95, 1e-8


class AdamW:
    def __init__(self, params: Params, weight_decay: float) -> None:
        self.params, self.weight_decay = params, weight_decay
        self.steps = 0
        # First and second moments: running means of each gradient and of its square.
        self.m = {name: backend_of(value).zeros_like(value) for name, value in params.items()}
        self.v = {name: backend_of(value).zeros_like(value) for name, value in params.items()}

    def step(self, grads: Params, lr: float) -> None:
        self.steps += 1
        # Bias correction: the moments start at zero, so early on they are too small by these factors.
        m_correction, v_correction = 1 - BETA1**self.steps, 1 - BETA2**self.steps
        for name, param in self.params.items():
            grad, m, v = grads[name], self.m[name], self.v[name]
            m += (grad - m) * (1 - BETA1)
            v += (grad * grad - v) * (1 - BETA2)
            if param.ndim == 2 and not name.endswith("_emb"):  # embeddings, biases and norms do not decay
                param *= 1 - lr * self.weight_decay
            param -= m * (lr / m_correction) / ((v / v_correction) ** 0.5 + EPSILON)


def learning_rate(step: int, steps: int, warmup_steps: int, peak: float, floor: float) -> float:
    """For step 1, 2, ... `steps`: linear warmup to `peak`, then cosine decay to `floor`."""
    if step <= warmup_steps:
        return peak * step / warmup_steps
    progress = (step - warmup_steps) / (steps - warmup_steps)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2


def clip_gradients(grads: Params, max_norm: float) -> float:
    """Scale all gradients to a global norm of at most `max_norm`. Returns the norm before clipping."""
    norm = math.sqrt(float(sum((grad * grad).sum() for grad in grads.values())))
    if 0 < max_norm < norm:
        for grad in grads.values():
            grad *= max_norm / norm
    return norm


def accumulate_gradients(model: GPT, batches: Sequence[Batch], rng: Any = None) -> float:
    """Set `model.grads` for the mean loss per target, and return that loss.

    The divisor counts the targets of all the batches, so the result does not depend on how they were split.
    """
    for grad in model.grads.values():
        grad.fill(0)
    num_targets = sum(int(batch.supervised.sum()) for batch in batches)
    total = 0.0
    for batch in batches:
        loss, backward = model.loss(batch, rng)
        backward(1 / num_targets)
        del backward  # frees this batch's activations before the next forward pass
        total += loss
    return total / num_targets


def train_step(
    model: GPT, optimizer: AdamW, batches: Sequence[Batch], lr: float, max_norm: float, rng: Any = None
) -> float:
    loss = accumulate_gradients(model, batches, rng)
    norm = clip_gradients(model.grads, max_norm)
    if not math.isfinite(loss + norm):
        raise UserError(
            f"the loss or its gradient is not finite at step {optimizer.steps + 1}. Nothing more was saved.\n"
            "Lower --lr, and pass --restart"
        )
    optimizer.step(model.grads, lr)
    return loss
