"""A native model's config and tensors, under the names that each transformers class expects."""

from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from torch import Tensor

from xihe.base.errors import UserError
from xihe.model import XiheConfig

Shell = Literal["auto", "llama", "qwen2moe", "xihe"]
_SHAPE = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
)


def choose_shell(shell: Shell, config: XiheConfig) -> Shell:
    stock: Shell = "qwen2moe" if config.use_moe else "llama"
    if shell not in ("auto", "xihe", stock):
        raise UserError(f"a {'MoE' if config.use_moe else 'Dense'} model does not fit --shell {shell}. Use {stock}")
    return stock if shell == "auto" else shell


def shared_width(config: XiheConfig) -> int:
    """Qwen2-MoE always has a shared expert. A model without one gets a narrow one of zeros."""
    return config.intermediate_size * config.num_shared_experts or 64


def shell_config(shell: Shell, config: XiheConfig, context: int, dtype: str) -> dict[str, Any]:
    common = {name: getattr(config, name) for name in _SHAPE} | {
        "max_position_embeddings": context,  # servers take this as their default context
        "tie_word_embeddings": True,
        "torch_dtype": dtype,
    }
    if shell == "xihe":
        classes = {
            "AutoConfig": "modeling_xihe.XiheHFConfig",
            "AutoModelForCausalLM": "modeling_xihe.XiheHFForCausalLM",
        }
        identity = {"model_type": "xihe", "architectures": ["XiheHFForCausalLM"], "auto_map": classes}
        return common | identity | {"native": vars(config)}
    # transformers 4 knows only rope_theta, and without it takes 10000 in silence; 5 uses rope_parameters.
    rope = {"rope_theta": config.rope_theta}
    common |= rope | {"rope_parameters": rope | {"rope_type": "default"}, "hidden_act": "silu"}
    if shell == "llama":
        return common | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    return common | {
        "model_type": "qwen2_moe",
        "architectures": ["Qwen2MoeForCausalLM"],
        "num_experts": config.num_routed_experts,
        "num_experts_per_tok": config.num_experts_per_topk,
        "norm_topk_prob": config.norm_topk_prob,
        "moe_intermediate_size": config.intermediate_size,
        "shared_expert_intermediate_size": shared_width(config),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "qkv_bias": True,
        "use_sliding_window": False,
    }


def shell_tensors(shell: Shell, config: XiheConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if shell == "qwen2moe":
        weights = one_tensor_per_expert(weights) | qwen2moe_zeros(config, weights)
    return {f"model.{name}": tensor for name, tensor in weights.items()}


def one_tensor_per_expert(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        if ".experts." in name:
            tensors |= {name.replace(".experts.", f".experts.{e}."): one.clone() for e, one in enumerate(tensor)}
        else:
            tensors[name] = tensor
    return tensors


def empty_shared_experts(config: XiheConfig) -> dict[str, Tensor]:
    if not config.use_moe or config.num_shared_experts:
        return {}
    hidden, width = config.hidden_size, shared_width(config)
    shapes = {".gate_proj": (width, hidden), ".up_proj": (width, hidden), ".down_proj": (hidden, width)}
    return {
        f"layers.{layer}.mlp.shared_expert{part}.weight": torch.zeros(shape)
        for layer in range(config.num_hidden_layers)
        for part, shape in (shapes | {"_gate": (1, hidden)}).items()
    }


def qwen2moe_zeros(config: XiheConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that Qwen2-MoE has and we lack."""
    # vLLM allocates these biases whatever the config says, and does not notice when they are missing.
    biases = {
        name.removesuffix("weight") + "bias": torch.zeros(len(tensor))
        for name, tensor in weights.items()
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    }
    return biases | empty_shared_experts(config)


def write_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)  # safetensors writes for its owner only
