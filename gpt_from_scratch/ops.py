"""The operations of a GPT, attention aside.

Each returns its output and its own `backward`, which turns the loss's gradient for the output (`dy`) into the
gradients for the inputs (`dx`, `dw`, ...). What `backward` needs from the forward pass, it keeps as a closure.

Shapes: N tokens, D features, V vocabulary entries. Updates in place (`*=`, `out=`) are for speed: on a CPU, filling
a new array costs more than the arithmetic.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from gpt_from_scratch.backend import Array, backend_of

Backward: TypeAlias = Callable[[Any], Any]

NORM_EPSILON = 1e-5
GELU_A = math.sqrt(2 / math.pi)
GELU_B = 0.044715 * GELU_A


def embedding(table: Array, ids: Array) -> tuple[Array, Backward]:
    """y[n] = table[ids[n]]. [V, D], [N] -> [N, D]"""
    xp = backend_of(table)

    def backward(dy: Array) -> Array:
        # A repeated id gets the sum of its gradients. `dtable[ids] += dy` would keep only one of them.
        dtable = xp.zeros_like(table)
        xp.add.at(dtable, ids, dy)
        return dtable

    return table[ids], backward


def linear(x: Array, w: Array, b: Array) -> tuple[Array, Backward]:
    """y = x w + b. [N, in], [in, out], [out] -> [N, out]"""
    y = x @ w
    y += b

    def backward(dy: Array) -> tuple[Array, Array, Array]:
        # y[n, o] = sum_i x[n, i] w[i, o] + b[o]. Each input sums dy times its factor, over the outputs that it reaches.
        return dy @ w.T, x.T @ dy, dy.sum(axis=0)

    return y, backward


def layer_norm(x: Array, w: Array, b: Array) -> tuple[Array, Backward]:
    """y = z w + b, where z = (x - mean) / std along each row. [N, D], [D], [D] -> [N, D]"""
    z = x - x.mean(axis=-1, keepdims=True)
    std = ((z * z).mean(axis=-1, keepdims=True) + NORM_EPSILON) ** 0.5  # [N, 1]
    z /= std

    def backward(dy: Array) -> tuple[Array, Array, Array]:
        # x[j] moves z[i] directly, through the mean and through std: dz[i]/dx[j] = ([i = j] - 1/D - z[i] z[j]/D) / std.
        # Summed over i with dz = dy w, that is dx = (dz - mean(dz) - z mean(dz z)) / std.
        dz = dy * w
        dx = dz - dz.mean(axis=-1, keepdims=True)
        dx -= z * (dz * z).mean(axis=-1, keepdims=True)
        dx /= std
        return dx, (dy * z).sum(axis=0), dy.sum(axis=0)

    return z * w + b, backward


def gelu(x: Array) -> tuple[Array, Backward]:
    """y = x g, where the gate g = (1 + tanh u) / 2 and u = A x + B x³. This is GPT-2's form of GELU."""
    gate = 0.5 + 0.5 * backend_of(x).tanh((x * x * GELU_B + GELU_A) * x)
    y = x * gate

    def backward(dy: Array) -> Array:
        # tanh' = 1 - tanh² makes dg/du = 2 g (1 - g). By the product rule, dy/dx = g + y (1 - g) 2 (A + 3 B x²).
        return ((x * x * (6 * GELU_B) + 2 * GELU_A) * y * (1 - gate) + gate) * dy

    return y, backward


def dropout(x: Array, p: float, rng: Any) -> tuple[Array, Backward]:
    """Zero each entry with probability `p`, and scale the rest to keep the mean. Without `rng`, do nothing."""
    if rng is None or p == 0:
        return x, lambda dy: dy
    factor = (rng.random(x.shape, dtype=x.dtype) >= p).astype(x.dtype) / (1 - p)

    def backward(dy: Array) -> Array:
        # Once drawn, the factors are constants.
        return dy * factor

    return x * factor, backward


def unembedding(x: Array, table: Array) -> tuple[Array, Backward]:
    """logits = x tableᵀ: how well each token's embedding matches x. [N, D], [V, D] -> [N, V]"""

    def backward(dlogits: Array) -> tuple[Array, Array]:
        # As `linear`, with w = tableᵀ and no bias.
        return dlogits @ table, dlogits.T @ x

    return x @ table.T, backward


def softmax_in_place(x: Array) -> Array:
    """Turn each row into p = exp(x) / sum(exp(x)). Returns log(sum(exp(x))), with a last axis of size 1."""
    xp = backend_of(x)
    largest = x.max(axis=-1, keepdims=True)
    x -= largest  # p stays the same, and exp cannot overflow
    xp.exp(x, out=x)
    total = x.sum(axis=-1, keepdims=True)
    x /= total
    return largest + xp.log(total)


def cross_entropy(logits: Array, targets: Array) -> tuple[float, Backward]:
    """The sum of -log p[target] over the rows. [N, V], [N] -> a number

    The logits are the largest array of all, so their memory is reused for p and then for the gradient.
    """
    rows = backend_of(logits).arange(len(targets))
    target_logits = logits[rows, targets]
    losses = softmax_in_place(logits)[:, 0] - target_logits
    probs = logits

    def backward(dloss: float) -> Array:
        # A row's loss is log(sum(exp(logits))) - logits[target]. The first term's gradient is p, the second's one-hot.
        dlogits = probs
        dlogits[rows, targets] -= 1
        dlogits *= dloss
        return dlogits

    return float(losses.sum()), backward
