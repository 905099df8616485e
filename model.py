"""The Xihe Transformer: Dense or mixture-of-experts, with a KV cache. This file needs only torch.

It reads top to bottom: config, norm, RoPE, attention, MLP, MoE, block, model, KV cache. The kernels that depend
on the device come last, and change only the speed.

Samples are packed, not padded to one length: their tokens lie end to end, [tokens, hidden], through every layer,
and only attention regroups them by sample. Shapes below use T for all tokens, B for samples, L for a sample's
length, H for heads, D for head size, E for experts and P for the length of a trained prefix.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True, kw_only=True)
class XiheConfig:
    vocab_size: int = 6400
    hidden_size: int = 512
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    intermediate_size: int = 0  # 0: 8/3 of hidden_size, rounded up to a multiple of 64
    max_position_embeddings: int = 32768
    rope_theta: float = 1_000_000.0
    rms_norm_eps: float = 1e-5
    dropout: float = 0.0
    use_moe: bool = False
    num_routed_experts: int = 7
    num_shared_experts: int = 1
    num_experts_per_topk: int = 2
    norm_topk_prob: bool = True
    # What pretrained families do differently
    head_dim: int = 0  # 0: hidden_size / num_attention_heads
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3
    tie_word_embeddings: bool = True
    rope_scaling: dict[str, Any] | None = None  # Llama 3's or YaRN's, under transformers' keys
    vocab_padding: int = 0  # how many of the last embeddings stand for no token

    def __post_init__(self) -> None:
        if self.intermediate_size == 0:
            object.__setattr__(self, "intermediate_size", 64 * math.ceil(self.hidden_size * 8 / 3 / 64))
        if self.num_experts_per_topk == 1:  # one weight renormalised is always 1: the router would get no gradient
            object.__setattr__(self, "norm_topk_prob", False)
        may_be_unset = ("dropout", "num_shared_experts", "head_dim", "rope_scaling", "vocab_padding")
        for name, value in vars(self).items():
            if not isinstance(value, bool) and name not in may_be_unset and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}")
        hidden, heads, kv_heads = self.hidden_size, self.num_attention_heads, self.num_key_value_heads
        if self.head_dim == 0 and hidden % heads == 0:
            object.__setattr__(self, "head_dim", hidden // heads)
        if self.head_dim <= 0 or self.head_dim % 2:
            raise ValueError(f"hidden_size ({hidden}) must split into num_attention_heads ({heads}) of even size")
        if heads % kv_heads:
            raise ValueError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
        if not 0 <= self.dropout < 1 or self.num_shared_experts < 0:
            raise ValueError("dropout must be at least 0 and below 1, and num_shared_experts at least 0")
        if self.use_moe and self.num_experts_per_topk > self.num_routed_experts:
            raise ValueError(f"num_experts_per_topk cannot exceed num_routed_experts ({self.num_routed_experts})")
        if self.use_moe and (hidden % 8 or self.intermediate_size % 8):
            raise ValueError("the experts' grouped_mm needs hidden_size and intermediate_size in multiples of 8")

    @property
    def yarn(self) -> dict[str, Any] | None:
        return self.rope_scaling if self.rope_scaling and self.rope_scaling["rope_type"] == "yarn" else None

    @property
    def attention_factor(self) -> float:
        """YaRN scales queries and keys by this, which sharpens an attention that has more keys to spread over."""
        return 1 + 0.1 * math.log(self.yarn["factor"]) if self.yarn else 1.0


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.requires_grad and not torch.compiler.is_compiling():
            y = CpuRMSNorm.apply(x.float(), self.weight.float(), self.eps)  # the same, with a faster backward pass
        else:
            y = F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps)
        return to_autocast_dtype(y.to(x.dtype))


def rope_frequencies(config: XiheConfig, device: torch.device | None = None) -> Tensor:
    """[D/2] radians per position."""
    exponents = torch.arange(0, config.head_dim, 2, device=device).float() / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    if not (scaling := config.rope_scaling):
        return frequencies
    # For a longer context, slow down the waves that make few turns within the original one.
    turns = scaling["original_max_position_embeddings"] / (2 * math.pi)  # of the first wave
    if config.yarn:  # those with over 32 stay as they are, and those with under 1 are slowed in full
        first, last = (math.log(turns / n, config.rope_theta) * config.head_dim / 2 for n in (32, 1))
        first, last = max(math.floor(first), 0), min(math.ceil(last), config.head_dim - 1)
        kept = 1 - (torch.arange(len(frequencies), device=device) - first) / max(last - first, 0.001)
    else:
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = (turns * frequencies - low) / (high - low)
    return (frequencies / scaling["factor"]).lerp(frequencies, kept.clamp(0, 1))


def rope_angles(positions: Tensor, config: XiheConfig, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What `rotate` multiplies by: (cos, cos) and (-sin, sin) of each position's D/2 angles, [T, 1, D]."""
    angles = positions[:, None, None].float() * rope_frequencies(config, positions.device)
    cos, sin = (to_autocast_dtype((x * config.attention_factor).to(dtype)) for x in (angles.cos(), angles.sin()))
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: the position's i-th angle turns (a, b) = (x[i], x[i + D/2]) to (a cos - b sin, b cos + a sin)."""
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, dims=-1), sin)


class Attention(nn.Module):
    """Causal grouped-query attention: several query heads share each head of keys and values.

    `prefix` is None except in prefix tuning, where it holds trained keys and values that every token sees.
    """

    def __init__(self, config: XiheConfig, layer: int) -> None:
        super().__init__()
        hidden, size = config.hidden_size, config.head_dim
        self.layer, self.head_dim, self.qk_norm = layer, size, config.qk_norm
        self.q_proj = Linear(hidden, config.num_attention_heads * size, config.qkv_bias)
        self.k_proj = Linear(hidden, config.num_key_value_heads * size, config.qkv_bias)
        self.v_proj = Linear(hidden, config.num_key_value_heads * size, config.qkv_bias)
        self.o_proj = Linear(config.num_attention_heads * size, hidden)
        if config.qk_norm:
            self.q_norm, self.k_norm = RMSNorm(size, config.rms_norm_eps), RMSNorm(size, config.rms_norm_eps)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], packing: Packing, prefix: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x, *rope)  # [T, H, D], with fewer heads in k and v
        y = packing.attend(self.layer, q, k, v, prefix)  # softmax(q k / sqrt(D)) v, within each sample
        return self.o_proj(y.flatten(1))

    def qkv(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (proj(x).unflatten(1, (-1, self.head_dim)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, cos, sin), rotate(k, cos, sin), v


class Packing:
    """Which sample each of the T tokens is in, and at what position. Attention stays inside a sample."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = lengths
        self.sizes = to_device(torch.tensor(lengths), device)  # [B]
        self.sample = torch.repeat_interleave(self.sizes, output_size=sum(lengths))  # [T] (2, 3) give 0 0 1 1 1
        starts = self.sizes.cumsum(0) - self.sizes
        self.positions = torch.arange(len(self.sample), device=device) - starts[self.sample]  # 0 1 0 1 2

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, prefix: Tensor | None) -> Tensor:
        """[T, H, D] in and out. Neighbouring samples of equal length share one call. `layer` is for a KV cache."""
        runs = [(len(list(run)), length) for length, run in groupby(self.lengths)]
        sizes = [count * length for count, length in runs]
        outputs = []
        for shape, *qkv in zip(runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
            q, k, v = (x.unflatten(0, shape).transpose(1, 2) for x in qkv)
            outputs.append(attention(q, k, v, None, prefix).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, prefix: Tensor | None) -> Tensor:
    """q, k and v are [B, H, L, D]. `mask` is added to the scores, and None means causal.

    Every query also sees `prefix`, [2, kv heads, P, D].
    """
    if prefix is not None:
        if mask is None:
            mask = q.new_full((q.size(2), k.size(2)), -math.inf).triu(1)
        mask = F.pad(mask, (prefix.size(2), 0))
        k, v = prepend(prefix[0], k), prepend(prefix[1], v)
    if q.is_cuda:
        k, v = repeat_heads(k, q), repeat_heads(v, q)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=not q.is_cuda)


def prepend(prefix: Tensor, x: Tensor) -> Tensor:
    return torch.cat([prefix.to(x.dtype).expand(len(x), -1, -1, -1), x], dim=2)


class MLP(nn.Module):
    """SwiGLU."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden, width)
        self.up_proj = Linear(hidden, width)
        self.down_proj = Linear(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class GroupedLinear(nn.Module):
    """One matrix per expert, applied to rows sorted by expert. Expert e's rows stop at `ends[e]`."""

    def __init__(self, experts: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, out_features, in_features))

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, ends)


class Experts(nn.Module):
    """All routed SwiGLUs, stacked. An idle expert still gets a gradient, of zeros, which DDP needs."""

    def __init__(self, count: int, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = GroupedLinear(count, hidden, width)
        self.up_proj = GroupedLinear(count, hidden, width)
        self.down_proj = GroupedLinear(count, width, hidden)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x, ends)) * self.up_proj(x, ends), ends)


class MoE(nn.Module):
    """A router (`gate`) sends each token to its top k experts. Shared experts see every token."""

    def __init__(self, config: XiheConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.intermediate_size
        self.config = config
        self.gate = Linear(hidden, config.num_routed_experts)
        self.experts = Experts(config.num_routed_experts, hidden, width)
        if config.num_shared_experts:  # n shared experts add up to one that is n times as wide
            self.shared_expert = MLP(hidden, width * config.num_shared_experts)
            self.shared_expert_gate = Linear(hidden, 1)

    def forward(self, x: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        top_k = self.config.num_experts_per_topk
        probs = self.gate(x).float().softmax(dim=-1)  # [T, E]
        weights, chosen = probs.topk(top_k, dim=-1)  # [T, k]
        if self.config.norm_topk_prob:
            weights = weights / weights.sum(dim=-1, keepdim=True)

        # Sort the T x k assignments by expert, run all experts in one grouped_mm, and unsort.
        sorted_experts, order = chosen.flatten().sort(stable=True)
        experts = torch.arange(probs.size(1), device=x.device)
        ends = torch.searchsorted(sorted_experts, experts, right=True, out_int32=True)
        if not has_grouped_kernel(x):
            ends = ends.cpu()  # once, for all the layer's matrix multiplications
        inputs = x.index_select(0, order // top_k)  # [T x k, hidden] each assignment's token
        outputs = self.experts(inputs, ends).index_select(0, order.argsort())
        y = (outputs.unflatten(0, (-1, top_k)) * weights[:, :, None].to(outputs.dtype)).sum(dim=1)

        if self.config.num_shared_experts:
            y = y + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
        return y, balance_loss(probs, chosen, packing)


def balance_loss(probs: Tensor, chosen: Tensor, packing: Packing) -> Tensor:
    """The auxiliary loss that keeps the router from favouring a few experts. [B], and 1 when the load is even.

    It is E x the sum over experts of (their share of a sample's choices) x (their mean probability).
    """

    def sample_mean(x: Tensor) -> Tensor:
        sums = x.new_zeros(len(packing.sizes), x.size(1)).index_add(0, packing.sample, x)
        return sums / packing.sizes.clamp(min=1)[:, None]

    share = torch.zeros_like(probs).scatter(1, chosen, 1 / chosen.size(1))
    return probs.size(1) * (sample_mean(share) * sample_mean(probs)).sum(dim=1)


class Block(nn.Module):
    def __init__(self, config: XiheConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MoE(config) if config.use_moe else MLP(config.hidden_size, config.intermediate_size)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, rope: tuple[Tensor, Tensor], packing: Packing, prefix: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), rope, packing, prefix))
        h = self.post_attention_layernorm(x)
        h, balance = self.mlp(h, packing) if isinstance(self.mlp, MoE) else (self.mlp(h), None)
        return x + self.dropout(h), balance


class Output(NamedTuple):
    logits: Tensor
    balance: Tensor | None  # [B] each sample's balance loss, averaged over layers; None for Dense


class XiheForCausalLM(nn.Module):
    def __init__(self, config: XiheConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self.cache_dtype: torch.dtype | None = None  # None: that of the hidden states
        self.lazy_cache = True  # whether a cache takes its memory only as it fills
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        self.num_tokens = config.vocab_size - config.vocab_padding  # the ids that may be sampled
        # For prefix tuning: [layers, 2, kv heads, P, D] keys and values that stand before every sample's own.
        self.prefix: Tensor | None = None
        for name, weight in self.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", ".bias")):
                nn.init.zeros_(weight)  # every block starts as the identity
            elif weight.ndim > 1:
                bound = math.sqrt(3 / config.hidden_size)  # standard deviation 1 / sqrt(hidden)
                nn.init.uniform_(weight, -bound, bound)
        # The embeddings are also the head, so identity blocks would predict that every token repeats itself. Flipping
        # half of the last norm's signs cancels that, so the loss starts near that of a uniform guess.
        nn.init.constant_(self.norm.weight[::2], -1.0)

    @classmethod
    def from_state_dict(cls, config: XiheConfig, weights: dict[str, Tensor]) -> Self:
        """A model around these very tensors, in their precision. A missing, extra or misshapen one is an error."""
        with torch.device("meta"):  # shapes alone: no memory, and no random initialisation
            model = cls(config)
        model.load_state_dict(weights, strict=True, assign=True)
        return model.eval()

    def forward(
        self,
        input_ids: Tensor,
        lengths: Sequence[int] | None = None,
        *,
        cache: KVCache | None = None,
        logits_at: Tensor | None = None,
    ) -> Output:
        """Take [T] tokens with each sample's length, or a plain [B, L] batch; logits come in the same shape.

        logits_at: indices into the T tokens; logits are computed for those alone.
        """
        hidden, balance = self.hidden_states(input_ids, lengths, cache=cache, at=logits_at)
        return Output(self.head(hidden), balance)

    def hidden_states(
        self,
        input_ids: Tensor,
        lengths: Sequence[int] | None = None,
        *,
        cache: KVCache | None = None,
        at: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The forward pass up to the head. Training applies the head inside the loss. `at` is `logits_at`."""
        x = self.embed_tokens(input_ids).to(self.norm.weight.dtype)  # frozen matrices may be in half precision
        return self.run_layers(x, lengths, cache, at, input_ids)

    def run_layers(
        self,
        x: Tensor,
        lengths: Sequence[int] | None = None,
        cache: KVCache | None = None,
        at: Tensor | None = None,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """From embeddings, through every block and the last norm. Also returns the MoE balance loss.

        With `input_ids`, tokens that several samples begin with may be computed once.
        """
        shape, x = x.shape[:-1], x.flatten(0, -2)
        if lengths is None:
            lengths = [shape[-1]] * (len(x) // shape[-1])
        samples, tokens = len(lengths), len(x)
        packing: Packing
        if cache is not None:
            packing = cache.extend(lengths)
        else:
            flash = self.prefix is None and has_flash_kernel(x, self.config.head_dim)
            kind, shared = choose_packing(x.device.type, flash, max(lengths)), list[int]()
            needs_every_copy = self.config.dropout or self.config.use_moe  # for its own noise, or its balance loss
            if kind is BlockPacking and input_ids is not None and at is not None and not needs_every_copy:
                kept, row_of, lengths, shared = share_openings(input_ids.flatten().tolist(), lengths)
                x, at = x.index_select(0, kept), row_of[at]
            if padding := -len(x) % row_multiple(x.device.type, compute_dtype(x)):  # a last sample, dropped below
                x, lengths = F.pad(x, (0, 0, 0, padding)), [*lengths, padding]
            packing = BlockPacking(lengths, x.device, shared) if shared else kind(lengths, x.device)
        positions = packing.positions + (0 if self.prefix is None else self.prefix.size(3))
        rope = rope_angles(positions, self.config, x.dtype)

        balances = []
        for index, layer in enumerate(self.layers):
            inputs = (x, rope, packing, None if self.prefix is None else self.prefix[index])
            recompute = self.gradient_checkpointing and self.training
            x, balance = checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)
            balances.append(balance)

        x = x[:tokens].unflatten(0, shape) if at is None else x.index_select(0, at)
        balance = torch.stack(balances).mean(dim=0)[:samples] if self.config.use_moe else None
        return self.norm(x), balance

    def head(self, hidden: Tensor) -> Tensor:
        """From hidden states to logits."""
        return linear(hidden, self.head_weight, self.training)

    @property
    def head_weight(self) -> Tensor:
        """[vocabulary, hidden]. When they are tied, the embeddings are also the output projection."""
        return (self.lm_head or self.embed_tokens).weight

    def new_cache(self, rows: int, capacity: int) -> KVCache:
        config, dtype, device = self.config, self.cache_dtype or self.norm.weight.dtype, self.norm.weight.device
        shape = (2, config.num_hidden_layers, rows, config.num_key_value_heads, capacity, config.head_dim)
        return KVCache((lazy_zeros if self.lazy_cache else torch.zeros)(shape, dtype=dtype, device=device))


class KVCache:
    """Keys and values for a batch of sequences, allocated once. Each row fills at its own pace."""

    def __init__(self, zeros: Tensor) -> None:
        self.both = zeros
        self.keys, self.values = zeros[0], zeros[1]  # [layers, B, kv heads, capacity, D] each
        self.capacity = self.keys.size(3)
        self.filled = [0] * self.keys.size(1)

    def extend(self, lengths: Sequence[int]) -> Packing:
        """Take `lengths[row]` new tokens, possibly none, in each row."""
        before, after = self.filled, [old + new for old, new in zip(self.filled, lengths, strict=True)]
        if max(after) > self.capacity:
            raise ValueError(f"{max(after)} tokens do not fit a cache of {self.capacity}")
        self.filled = after
        return CachedPacking(lengths, before, self)

    def copy_row(self, row: int, source: KVCache, source_row: int, without: int = 0) -> None:
        """Copy a sequence here, from this cache or another, `without` so many of its last tokens."""
        length = self.filled[row] = source.filled[source_row] - without
        self.both[:, :, row, :, :length] = source.both[:, :, source_row, :, :length]

    def clear_row(self, row: int) -> None:
        self.filled[row] = 0


class CachedPacking(Packing):
    """New tokens that continue the rows of a cache. One pass may read prompts and continue answers."""

    def __init__(self, lengths: Sequence[int], before: list[int], cache: KVCache) -> None:
        rows = [row for row, length in enumerate(lengths) for _ in range(length)]
        positions = [at for start, end in zip(before, cache.filled, strict=True) for at in range(start, end)]
        numbers = to_device(torch.tensor([*lengths, *rows, *positions]), cache.keys.device)  # one copy for all three
        self.lengths = lengths
        self.sizes, self.sample, self.positions = numbers.split_with_sizes([len(lengths), len(rows), len(rows)])

        def kind(row: int) -> tuple[int, int]:
            """Neighbours share a call if each has one new token, or each a few, and they hold about as many."""
            return min(lengths[row], 2) if lengths[row] <= 64 else 3 + row, (cache.filled[row] // 512).bit_length()

        runs = [list(run) for (new, _), run in groupby(range(len(lengths)), kind) if new]  # idle rows cost nothing
        spans = [slice(run[0], run[-1] + 1) for run in runs]
        self.counts = [sum(lengths[span]) for span in spans]
        self.groups = [
            CachedRows(cache, span, lengths[span], own) if lengths[span.start] > 1 else NextTokens(cache, span, own)
            for span, own in zip(spans, self.positions.split_with_sizes(self.counts), strict=True)
        ]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, prefix: Tensor | None) -> Tensor:
        if len(self.groups) == 1:
            return self.groups[0].attend(layer, q, k, v, prefix)
        parts = zip(self.groups, *(x.split(self.counts) for x in (q, k, v)), strict=True)
        return torch.cat([group.attend(layer, q, k, v, prefix) for group, q, k, v in parts])


class CachedRows:
    """Neighbouring rows of a cache. They store their new keys and values, and attend to all that they hold."""

    def __init__(self, cache: KVCache, span: slice, lengths: Sequence[int], positions: Tensor) -> None:
        new, end = Packing(lengths, positions.device), max(cache.filled[span])
        self.shape = (len(lengths), max(lengths))
        self.rows, self.places, self.positions = new.sample, new.positions, positions  # [T] each
        self.keys, self.values = cache.keys[:, span, :, :end], cache.values[:, span, :, :end]
        # A query sees the keys up to its own position, so the mask is right for any number of new tokens.
        self.mask = mask_after(self.padded(positions), end, self.keys.dtype)[:, None]  # [B, 1, L, end]

    def padded(self, x: Tensor) -> Tensor:
        """From [T, ...] to [B, L, ...]."""
        return x.new_zeros(*self.shape, *x.shape[1:]).index_put_((self.rows, self.places), x)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, prefix: Tensor | None) -> Tensor:
        keys, values = self.keys[layer], self.values[layer]  # [B, kv, end, D]
        keys[self.rows, :, self.positions] = k.detach().to(keys.dtype)  # no gradient flows through a cache
        values[self.rows, :, self.positions] = v.detach().to(keys.dtype)
        y = attention(self.padded(q.to(keys.dtype)).transpose(1, 2), keys, values, self.mask, prefix)
        return y[self.rows, :, self.places]


def mask_after(positions: Tensor, end: int, dtype: torch.dtype) -> Tensor:
    """[..., end] to add to attention's scores: 0 up to each position, and minus infinity after it."""
    return torch.where(torch.arange(end, device=positions.device) <= positions[..., None], 0.0, -math.inf).to(dtype)


# Kernels for particular devices


def choose_packing(device: str, flash: bool, longest: int) -> type[Packing]:
    """The plain `Packing` makes an attention call for each length, which only long samples on a CPU repay."""
    if device == "cpu":
        return BlockPacking if longest <= 1024 else Packing
    return FlashPacking if flash else PaddedPacking


def has_flash_kernel(x: Tensor, head_dim: int) -> bool:
    """FlashAttention needs half precision and an Ampere card or newer, and torch for Windows lacks it."""
    if not (x.is_cuda and torch.backends.cuda.is_flash_attention_available()):
        return False
    fits = compute_dtype(x) in (torch.float16, torch.bfloat16) and head_dim % 8 == 0 and head_dim <= 192
    return fits and torch.backends.cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(x.device) >= (8, 0)


class FlashPacking(Packing):
    """FlashAttention reads packed samples as they lie."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(lengths, device)
        self.offsets, self.longest = F.pad(self.sizes.cumsum(0), (1, 0)).int(), max(lengths)  # [B + 1]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, prefix: Tensor | None) -> Any:
        from torch.nn.attention.varlen import varlen_attn  # it takes a second to import

        k, v = repeat_heads(k, q), repeat_heads(v, q)
        causal = (-1, 0)  # any number of keys to the left, and none to the right
        return varlen_attn(q, k, v, self.offsets, self.offsets, self.longest, self.longest, window_size=causal)


class PaddedPacking(Packing):
    """Pads the samples to one length for attention alone. The padding comes last, so no real token sees it."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(lengths, device)
        width = max(lengths) + -max(lengths) % row_multiple(device.type)
        self.shape = (len(lengths), width)
        self.slots = self.sample * width + self.positions  # [T] each token's place among [B, L]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, prefix: Tensor | None) -> Tensor:
        padded = (x.new_zeros(math.prod(self.shape), *x.shape[1:]).index_copy(0, self.slots, x) for x in (q, k, v))
        q, k, v = (x.unflatten(0, self.shape).transpose(1, 2) for x in padded)
        return attention(q, k, v, None, prefix).transpose(1, 2).flatten(0, 1).index_select(0, self.slots)


def repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values for each query head. With shared heads, CUDA would often hold all L x L scores in fp32."""
    return x if x.size(1) == q.size(1) else x.repeat_interleave(q.size(1) // x.size(1), dim=1)


class BlockPacking(Packing):
    """For a CPU: cuts the rows into equal blocks of queries, wherever the samples end, and masks what each may not see.

    A block needs only the keys that its first row sees, and its own. Blocks with about as many keys go together.
    A sample may continue the first `shared` tokens of the sample before it, and then has rows for the rest alone.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, shared: Sequence[int] = ()) -> None:
        super().__init__(lengths, device)
        skipped = torch.tensor([*shared, *[0] * (len(lengths) - len(shared))])  # [B]
        self.positions = self.positions + skipped[self.sample]
        last, longest = len(self.sample) - 1, int(self.positions.max()) + 1
        places = torch.arange(longest)
        owner = (torch.arange(len(lengths))[:, None] * (skipped[:, None] <= places)).cummax(dim=0).values
        row_at = (self.sizes.cumsum(0) - self.sizes - skipped)[owner] + places  # [B, L] each position's row

        self.block = block = 32 if longest <= 128 else 64 if longest <= 384 else 128
        depths, self.order = self.positions[::block].sort(stable=True)  # how many earlier keys each block sees
        self.counts = (depths / block).round().unique_consecutive(return_counts=True)[1].tolist()  # blocks in a group
        self.masks, key_rows = [], []
        for first in (self.order[:, None] * block).split(self.counts):
            rows, depth = (first + torch.arange(block)).clamp(max=last), self.positions[first]
            slots = torch.arange(block + 16 * math.ceil(int(depth.max()) / 16))
            earlier = row_at[self.sample[first], slots.clamp(max=longest - 1)]
            keys = torch.where(slots < depth, earlier, first + slots - depth)[:, None]  # [blocks, 1, keys] their rows
            is_in_sample = row_at[self.sample[rows, None], self.positions[keys.clamp(max=last)]] == keys
            self.masks.append(torch.where(is_in_sample & (keys <= rows[:, :, None]), 0.0, -math.inf).bfloat16())
            key_rows.append(keys.clamp(max=last).flatten())
        self.key_rows, self.key_counts = torch.cat(key_rows), list(map(len, key_rows))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, prefix: Tensor | None) -> Tensor:
        (tokens, kv_heads, size), padding = k.shape, -len(k) % self.block
        q = F.pad(q, (0, 0, 0, 0, 0, padding)) if padding else q
        q = q.reshape(len(self.order), self.block, kv_heads, -1).transpose(1, 2).index_select(0, self.order)
        ks, vs = (x.index_select(0, self.key_rows).split(self.key_counts) for x in (k * size**-0.5, v))
        outputs = []
        for mask, queries, *kv in zip(self.masks, q.split(self.counts), ks, vs, strict=True):
            k, v = (x.unflatten(0, (len(mask), -1)).transpose(1, 2).contiguous() for x in kv)  # [blocks, kv, keys, D]
            if prefix is not None:
                k, v, mask = prepend(prefix[0] * size**-0.5, k), prepend(prefix[1], v), F.pad(mask, (prefix.size(2), 0))
            scores = queries.view(len(mask), kv_heads, -1, size) @ k.mT  # the heads that share keys go as more queries
            weights = (scores.unflatten(2, (self.block, -1)) + mask[:, None, :, None]).softmax(dim=-1)
            outputs.append((weights.flatten(2, 3) @ v).view(queries.shape))
        y = torch.cat(outputs).transpose(1, 2).index_select(0, self.order.argsort()).view(tokens + padding, -1, size)
        return y[:tokens] if padding else y


class NextTokens:
    """CachedRows for one new token in each row, which is what decoding mostly does, in fewer operations."""

    def __init__(self, cache: KVCache, span: slice, positions: Tensor, end: int = 0) -> None:
        end = end or max(cache.filled[span])
        keys, values = cache.keys[:, span].flatten(1, 2), cache.values[:, span].flatten(1, 2)
        self.stores = keys.flatten(1, 2).unbind(), values.flatten(1, 2).unbind()  # per layer, [B x kv x capacity, D]
        self.keys, self.values = keys[:, :, :end].mT.unbind(), values[:, :, :end].unbind()  # [B x kv, D, end], and .mT
        self.positions, per_head = positions, positions[:, None].expand(-1, cache.keys.size(2)).flatten()
        self.slots = torch.arange(len(per_head), device=keys.device).mul_(cache.capacity).add_(per_head)
        self.mask = mask_after(per_head, end, keys.dtype)[:, None]  # [B x kv, 1, end]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, prefix: Tensor | None) -> Tensor:
        keys, values, mask, (rows, kv_heads, size) = self.keys[layer], self.values[layer], self.mask, k.shape
        if v.dtype != values.dtype or torch.is_grad_enabled():
            q, k, v = (x.detach().to(values.dtype) for x in (q, k, v))
        self.stores[0][layer].index_copy_(0, self.slots, k.reshape(-1, size))
        self.stores[1][layer].index_copy_(0, self.slots, v.reshape(-1, size))
        queries = q.reshape(rows * kv_heads, -1, size)  # the heads that share keys go as more queries
        if prefix is None and values.dtype == torch.float32:  # in half precision, the scores would be rounded
            return mask.baddbmm(queries, keys, alpha=size**-0.5).softmax(-1).bmm(values).view(q.shape)
        queries, keys, values, mask = (x.unflatten(0, (rows, kv_heads)) for x in (queries, keys.mT, values, mask))
        return attention(queries, keys, values, mask, prefix).reshape(q.shape)


def share_openings(ids: list[int], lengths: Sequence[int]) -> tuple[Tensor, Tensor, list[int], list[int]]:
    """Sort the samples as a dictionary sorts words, and drop the tokens that each has in common with the one before.

    A template's system turn can be half of a short chat, and the two sides of a pair have the same prompt. Returns
    the tokens that are kept, each token's row among those, and how many tokens each sample keeps and shares.
    """
    samples = [
        (ids[end - length : end], end - length) for length, end in zip(lengths, accumulate(lengths), strict=True)
    ]
    kept: list[int] = []
    row_of, own, shared = [0] * len(ids), [], []
    before, rows = ids[:0], kept[:0]
    for tokens, start in sorted(samples):
        same = next((at for at, token in enumerate(before) if token != tokens[at]), len(before))
        before, rows = tokens, [*rows[:same], *range(len(kept), len(kept) + len(tokens) - same)]
        row_of[start : start + len(tokens)] = rows
        kept += range(start + same, start + len(tokens))
        own.append(len(tokens) - same)
        shared.append(same)
    return torch.tensor(kept), torch.tensor(row_of), own, shared


class CpuRMSNorm(torch.autograd.Function):
    """A CPU has no kernel for RMSNorm's gradient, and autograd takes ten passes. This borrows LayerNorm's kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return F.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), grad = ctx.saved_tensors, grads[0].contiguous()
        scale = (x.norm(dim=-1, keepdim=True).square() / len(weight) + ctx.eps).rsqrt()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        mean = grad.view(-1, len(weight)).mv(weight).view_as(scale) / len(weight)  # which only LayerNorm subtracts
        return grad_x.add_(mean * scale), grad_weight, None


class Linear(nn.Linear):
    """nn.Linear on the kernel below, by default without a bias."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias)

    def reset_parameters(self) -> None:
        """The model initialises all its weights itself."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.training, self.bias)


def linear(x: Tensor, weight: Tensor, training: bool, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias.

    With few rows, as in decoding, the time goes on reading the weight, which a CPU's BLAS leaves to one core. So split
    the weight into slices for bmm, which uses every core.
    """
    if not torch.is_autocast_enabled(x.device.type):
        weight = weight.to(x.dtype)
    if training or not x.is_cpu or x.ndim != 2 or x.size(0) > 32:
        return F.linear(x, weight, bias)
    outputs, inputs = weight.shape
    slices = math.gcd(outputs, 16)
    y = torch.bmm(weight.view(slices, -1, inputs), x.T.expand(slices, -1, -1)).view(outputs, -1).T.contiguous()
    return y if bias is None else y + bias.to(y.dtype)


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Expert e's rows of x, which stop at `ends[e]`, times weight[e].T."""
    x = to_autocast_dtype(x)
    weight = weight.to(x.dtype)
    return F.grouped_mm(x, weight.mT, offs=ends) if ends.device == x.device else expert_by_expert(x, weight, ends)


def expert_by_expert(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    rows = x.split(F.pad(ends, (1, 0)).diff().tolist())
    return torch.cat([F.linear(part, matrix) for part, matrix in zip(rows, weight.unbind(), strict=True)])


def has_grouped_kernel(x: Tensor) -> bool:
    """On other GPUs, every call of grouped_mm would wait for the device, to read the experts' sizes."""
    return x.is_cuda and compute_dtype(x) == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, only the pages that are written to take memory. So a short row of a long cache costs little."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a CUDA device would first wait for all the work queued there."""
    return x.pin_memory().to(device, non_blocking=True) if x.is_cpu and device.type == "cuda" else x.to(device)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The precision that matrix multiplications with x will have."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def to_autocast_dtype(x: Tensor) -> Tensor:
    """Cast once here: autocast would cast again for each projection, and skips grouped_mm."""
    return x.to(compute_dtype(x))


def row_multiple(device: str, dtype: torch.dtype = torch.float32) -> int:
    """What to round numbers of rows up to. A Mac keeps a graph for each shape, and a CPU in bf16 builds a kernel."""
    return 128 if device == "mps" else 16 if device == "cpu" and dtype == torch.bfloat16 else 1
