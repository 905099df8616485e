"""The GPT: embeddings, pre-LayerNorm blocks, and an output layer tied to the token embedding.

As in ops.py, each forward returns its backward. Here a backward also adds its weights' gradients to `GPT.grads`.
Shapes: B windows of T tokens, D features, V vocabulary entries.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpt_from_scratch.attention import KVCache, attention, mask_earlier_chats
from gpt_from_scratch.backend import Array
from gpt_from_scratch.ops import Backward, cross_entropy, dropout, embedding, gelu, layer_norm, linear, unembedding
from xihe.base.errors import UserError

Params: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Config:
    vocab_size: int = 8000
    seq_len: int = 192
    d_model: int = 192
    n_layers: int = 4
    n_heads: int = 6

    def __post_init__(self) -> None:
        if self.d_model % self.n_heads:
            raise UserError(f"--d-model {self.d_model} must be a multiple of --n-heads {self.n_heads}")


class Batch(NamedTuple):
    """Each field is [B, T]. A window may hold several chats, one after another."""

    tokens: Array
    positions: Array  # counted from the start of the token's chat, or of the window
    targets: Array  # the token that follows
    supervised: Array  # whether that target counts in the loss


def init_params(config: Config, seed: int) -> Params:
    rng, width = np.random.default_rng(seed), config.d_model
    params = {
        "tok_emb": rng.normal(0, 0.02, (config.vocab_size, width)),
        "pos_emb": rng.normal(0, 0.02, (config.seq_len, width)),
    }

    def add_norm(name: str) -> None:
        params[f"{name}_w"], params[f"{name}_b"] = np.ones(width), np.zeros(width)

    def add_linear(name: str, inputs: int, outputs: int, std: float = 0.02) -> None:
        params[f"{name}_w"], params[f"{name}_b"] = rng.normal(0, std, (inputs, outputs)), np.zeros(outputs)

    residual_std = 0.02 / math.sqrt(2 * config.n_layers)  # so that the sum of all branches does not grow with depth
    for layer in range(config.n_layers):
        add_norm(f"{layer}.ln1")
        add_linear(f"{layer}.qkv", width, 3 * width)
        add_linear(f"{layer}.proj", width, width, residual_std)
        add_norm(f"{layer}.ln2")
        add_linear(f"{layer}.up", width, 4 * width)
        add_linear(f"{layer}.down", 4 * width, width, residual_std)
    add_norm("ln_final")
    return {name: value.astype(np.float32) for name, value in params.items()}


class GPT:
    def __init__(self, config: Config, params: Params, xp: ModuleType = np, dropout_rate: float = 0.0) -> None:
        self.config, self.xp, self.dropout_rate = config, xp, dropout_rate
        self.params = {name: xp.array(value) for name, value in params.items()}
        self.grads = {name: xp.zeros_like(value) for name, value in self.params.items()}
        self.dtype = self.params["tok_emb"].dtype
        self.causal_mask = xp.asarray(np.triu(np.full((config.seq_len, config.seq_len), -np.inf, self.dtype), k=1))

    def loss(self, batch: Batch, rng: Any = None) -> tuple[float, Backward]:
        """The loss, summed over the supervised targets. `rng` turns dropout on. Call its backward at most once."""
        tokens, positions, targets, supervised = (self.xp.asarray(field) for field in batch)
        T = tokens.shape[1]
        mask = mask_earlier_chats(self.causal_mask[:T, :T], positions)
        x, body_back = self._body(tokens, positions, mask, rng)  # [B T, D]
        rows = self.xp.flatnonzero(supervised)  # the other tokens need no logits
        logits, output_back = unembedding(x[rows], self.params["tok_emb"])  # [rows, V]
        loss, loss_back = cross_entropy(logits, targets.ravel()[rows])

        def backward(dloss: float) -> None:
            dx = self.xp.zeros_like(x)
            dx[rows], dtable = output_back(loss_back(dloss))
            self.grads["tok_emb"] += dtable  # the tied table is used twice, so `_embed` adds to this too
            body_back(dx)

        return loss, backward

    def new_cache(self) -> list[KVCache]:
        config = self.config
        shape = (2, 1, config.n_heads, config.seq_len, config.d_model // config.n_heads)
        return [KVCache(self.xp.zeros(shape, self.dtype)) for _ in range(config.n_layers)]

    def next_logits(self, tokens: list[int], cache: list[KVCache]) -> Array:
        """Append `tokens` to the cache, and return the logits of the next token. -> [V]"""
        start, end = cache[0].length, cache[0].length + len(tokens)
        mask = self.causal_mask[None, start:end, :end]  # the new tokens see all cached ones
        x, _ = self._body(self.xp.asarray(tokens), self.xp.arange(start, end), mask, cache=cache)
        logits, _ = unembedding(x[-1:], self.params["tok_emb"])
        return logits[0]

    def _body(
        self, tokens: Array, positions: Array, mask: Array, rng: Any = None, cache: list[KVCache] | None = None
    ) -> tuple[Array, Backward]:
        """Everything up to the output layer. [B, T] -> [B T, D]"""
        x, embed_back = self._embed(tokens.ravel(), positions.ravel(), rng)
        backwards = [embed_back]
        for layer in range(self.config.n_layers):
            x, attend_back = self._attend(layer, x, mask, rng, cache[layer] if cache else None)
            x, mlp_back = self._mlp(layer, x, rng)
            backwards += [attend_back, mlp_back]
        x, norm_back = self._apply(layer_norm, "ln_final", x)
        backwards.append(norm_back)

        def backward(dx: Array) -> None:
            for back in reversed(backwards):  # the chain rule
                dx = back(dx)

        return x, backward

    def _embed(self, tokens: Array, positions: Array, rng: Any) -> tuple[Array, Backward]:
        token_emb, token_back = embedding(self.params["tok_emb"], tokens)
        position_emb, position_back = embedding(self.params["pos_emb"], positions)
        x, drop_back = dropout(token_emb + position_emb, self.dropout_rate, rng)

        def backward(dx: Array) -> None:
            dsum = drop_back(dx)  # both terms of a sum get its gradient
            self.grads["tok_emb"] += token_back(dsum)
            self.grads["pos_emb"] += position_back(dsum)

        return x, backward

    def _attend(self, layer: int, x: Array, mask: Array, rng: Any, cache: KVCache | None) -> tuple[Array, Backward]:
        h, norm_back = self._apply(layer_norm, f"{layer}.ln1", x)
        h, qkv_back = self._apply(linear, f"{layer}.qkv", h)  # [B T, 3 D]
        h, attention_back = attention(h, mask, self.config.n_heads, cache)  # [B T, D]
        h, proj_back = self._apply(linear, f"{layer}.proj", h)
        h, drop_back = dropout(h, self.dropout_rate, rng)

        def backward(dy: Array) -> Array:
            # y = x + branch(x): x reaches y by two paths, and their gradients add.
            return dy + norm_back(qkv_back(attention_back(proj_back(drop_back(dy)))))

        return x + h, backward

    def _mlp(self, layer: int, x: Array, rng: Any) -> tuple[Array, Backward]:
        h, norm_back = self._apply(layer_norm, f"{layer}.ln2", x)
        h, up_back = self._apply(linear, f"{layer}.up", h)  # [B T, 4 D]
        h, gelu_back = gelu(h)
        h, down_back = self._apply(linear, f"{layer}.down", h)  # [B T, D]
        h, drop_back = dropout(h, self.dropout_rate, rng)

        def backward(dy: Array) -> Array:
            return dy + norm_back(up_back(gelu_back(down_back(drop_back(dy)))))

        return x + h, backward

    def _apply(self, op: Callable[..., tuple[Array, Backward]], name: str, x: Array) -> tuple[Array, Backward]:
        """Run `linear` or `layer_norm` with the weight and bias called `name`."""
        y, op_back = op(x, self.params[f"{name}_w"], self.params[f"{name}_b"])

        def backward(dy: Array) -> Array:
            dx, dw, db = op_back(dy)
            self.grads[f"{name}_w"] += dw
            self.grads[f"{name}_b"] += db
            return dx

        return y, backward
