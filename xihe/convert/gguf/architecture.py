"""A native model's config and tensors, as llama.cpp expects them for its family."""

from dataclasses import replace
from typing import Any

import gguf
from torch import Tensor

from xihe.base.errors import UserError
from xihe.convert.families import family_of, hf_name, qwen2moe_zeros, shared_width
from xihe.model import XiheConfig, rope_frequencies


def settings(config: XiheConfig, context: int) -> dict[str, Any]:
    if config.use_moe and config.norm_topk_prob:
        raise UserError(
            "this MoE makes its chosen experts' weights sum to 1. llama.cpp does not, and would answer differently.\n"
            "For GGUF, pretrain it with --no-norm_topk_prob. This one can go to transformers and vLLM: --shell auto"
        )
    shape: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "context_length": context,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": float(config.rope_theta),
    }
    if config.use_moe:
        shape |= {
            "expert_count": config.num_routed_experts,
            "expert_used_count": config.num_experts_per_topk,
            "expert_feed_forward_length": config.intermediate_size,
            "expert_shared_feed_forward_length": shared_width(config),
        }
    name = family_of(config).name
    if config.yarn:
        shape |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(config.yarn["factor"]),
            "rope.scaling.original_context_length": config.yarn["original_max_position_embeddings"],
            "rope.scaling.attn_factor": 1 / config.attention_factor if config.qk_norm else 1.0,
        }
    elif config.rope_scaling and name != "llama":
        raise UserError(f"llama.cpp has Llama 3's RoPE scaling only for llama, not for {name}. Use --shell auto")
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in shape.items()}


def _names(config: XiheConfig, native_names: list[str]) -> dict[str, str]:
    architecture = gguf.MODEL_ARCH[family_of(config).name.upper()]
    table = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    return {name: str(table.get_name(hf_name(name), (".weight", ".bias"))) for name in native_names}


def _folded_factor(config: XiheConfig, name: str) -> float:
    """Ollama's `qwen3` leaves out YaRN's attention factor. So the norms carry it, and llama.cpp omits it too."""
    return config.attention_factor if name.endswith(("q_norm.weight", "k_norm.weight")) else 1.0


def _regroup(config: XiheConfig, name: str, weight: Tensor, head: tuple[int, int]) -> Tensor:
    """Our RoPE turns a head's rows (i, i + D/2) together, as the Qwens do. `llama` turns (2i, 2i + 1).

    Going by head size, not by a count of heads, this is the same for queries and for the fewer keys.
    """
    if family_of(config).name != "llama" or not name.endswith(("q_proj.weight", "k_proj.weight")):
        return weight
    return weight.unflatten(0, (-1, *head)).transpose(1, 2).flatten(0, 2)


def to_gguf(config: XiheConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if config.use_moe:
        weights = qwen2moe_zeros(config, weights) | weights
    tensors = {}
    for name, theirs in _names(config, list(weights)).items():
        weight = _regroup(config, name, weights[name], (2, config.head_dim // 2))
        if (factor := _folded_factor(config, name)) != 1:
            weight = weight * factor
        if name.endswith("shared_expert_gate.weight"):
            # llama.cpp's sigmoid is silu(x) / x, so a gate of zeros gives NaN. Any other does for an empty expert.
            weight = weight.flatten() if config.num_shared_experts else weight.new_ones(config.hidden_size)
        tensors[theirs] = weight
    if config.use_moe:  # `qwen2moe` has no tied embeddings
        tensors.setdefault("output.weight", weights["embed_tokens.weight"])
    if config.rope_scaling and not config.yarn:  # what each frequency is divided by
        tensors["rope_freqs.weight"] = rope_frequencies(replace(config, rope_scaling=None)) / rope_frequencies(config)
    return tensors


def from_gguf(config: XiheConfig, tensors: dict[str, Tensor], like: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: _regroup(config, name, tensors[theirs], (config.head_dim // 2, 2)).reshape_as(like[name])
        / _folded_factor(config, name)
        for name, theirs in _names(config, list(like)).items()
    }
