"""Masked self-attention, its masks, and the key-value cache.

Shapes: B windows of T tokens, which attend to S tokens (S = T without a cache); H heads of E features; D = H E.
"""

import math

from gpt_from_scratch.backend import Array, backend_of
from gpt_from_scratch.ops import Backward, softmax_in_place


class KVCache:
    """One layer's keys and values for the tokens processed so far. Later tokens never change them."""

    def __init__(self, buffer: Array) -> None:
        self.keys, self.values = buffer  # each [B, H, seq_len, E]
        self.length = 0

    def extend(self, k: Array, v: Array) -> tuple[Array, Array]:
        """Store the new tokens' keys and values, and return all of them. [B, H, T, E] -> [B, H, S, E]"""
        start, end = self.length, self.length + k.shape[2]
        self.keys[:, :, start:end], self.values[:, :, start:end] = k, v
        self.length = end
        return self.keys[:, :, :end], self.values[:, :, :end]


def mask_earlier_chats(causal_mask: Array, positions: Array) -> Array:
    """Hide from each token the chats that come before its own in the window. [T, T], [B, T] -> [B, T, T]"""
    xp = backend_of(positions)
    columns = xp.arange(positions.shape[1])
    chat_start = columns - positions  # [B, T]
    return xp.where(columns < chat_start[:, :, None], causal_mask.dtype.type(-math.inf), causal_mask)


def attention(qkv: Array, mask: Array, n_heads: int, cache: KVCache | None = None) -> tuple[Array, Backward]:
    """y = p v, where p = softmax(s) and s = q kᵀ / sqrt(E) + mask, for each head. [B T, 3 D] -> [B T, D]

    `mask` [B, T, S] is 0 where a token may attend and -inf elsewhere. A cache is for sampling: it has no backward.
    """
    xp = backend_of(qkv)
    B, T, _ = mask.shape
    q, k, v = qkv.reshape(B, T, 3, n_heads, -1).transpose(2, 0, 3, 1, 4)  # each [B, H, T, E]
    if cache is not None:
        k, v = cache.extend(k, v)  # [B, H, S, E]
    scale = 1 / math.sqrt(q.shape[-1])
    q = q * scale  # cheaper than scaling s
    p = q @ k.swapaxes(-1, -2)  # [B, H, T, S]
    p += mask[:, None]
    softmax_in_place(p)
    y = p @ v  # [B, H, T, E]

    def backward(dy: Array) -> Array:
        dy = dy.reshape(B, T, n_heads, -1).transpose(0, 2, 1, 3)  # [B, H, T, E]
        # y = p v is a matrix multiplication, as in `linear`.
        dv = p.swapaxes(-1, -2) @ dy
        dp = dy @ v.swapaxes(-1, -2)  # [B, H, T, T]
        # Softmax has dp[i]/ds[j] = p[i] ([i = j] - p[j]), so ds = p (dp - sum(dp p)): zero wherever the mask hid s.
        # And sum(dp p) = sum(dy y), which adds E terms instead of T.
        ds = dp
        ds -= (dy * y).sum(axis=-1, keepdims=True)
        ds *= p
        # s = q kᵀ is a matrix multiplication again, and this q is already scaled.
        dq = (ds @ k) * scale
        dk = ds.swapaxes(-1, -2) @ q
        return xp.stack([dq, dk, dv]).transpose(1, 3, 0, 2, 4).reshape(qkv.shape)

    return y.transpose(0, 2, 1, 3).reshape(B * T, -1), backward
