"""The model families, as one table that is read in both directions: for import, and for export."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from xihe.base.errors import UserError
from xihe.model import XiheConfig

Shell = Literal["auto", "llama", "qwen2", "qwen3", "qwen2moe", "xihe"]


class Family(NamedTuple):
    name: str  # its --shell, and its architecture in GGUF
    model_type: str
    architecture: str
    implies: dict[str, bool]  # our config fields that the class itself decides
    requires: dict[str, Any]  # their settings of which model.py computes only this value
    renames: dict[str, str]  # from our config fields to theirs, beyond those of the same name


_SAME_NAME = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "rms_norm_eps", "max_position_embeddings", "tie_word_embeddings"),
)
_SILU = {"hidden_act": "silu"}
_QWEN = _SILU | {"use_sliding_window": False}
_EXPERTS = {
    "intermediate_size": "moe_intermediate_size",
    "num_routed_experts": "num_experts",
    "num_experts_per_topk": "num_experts_per_tok",
    "norm_topk_prob": "norm_topk_prob",
}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": [], "qkv_bias": True}
# A model belongs to the first whose `implies` it has.
FAMILIES = [
    Family("qwen2moe", "qwen2_moe", "Qwen2MoeForCausalLM", {"use_moe": True}, _QWEN | _ALL_SPARSE, _EXPERTS),
    Family("qwen3", "qwen3", "Qwen3ForCausalLM", {"qk_norm": True}, _QWEN | {"attention_bias": False}, {}),
    Family("qwen2", "qwen2", "Qwen2ForCausalLM", {"qkv_bias": True}, _QWEN, {}),
    Family("llama", "llama", "LlamaForCausalLM", {}, _SILU | {"attention_bias": False, "mlp_bias": False}, {}),
]
_YARN = ("rope_type", "factor", "original_max_position_embeddings")
_ROPE_KEYS = {"default": (), "yarn": _YARN, "llama3": (*_YARN, "low_freq_factor", "high_freq_factor")}
_PLAIN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def family_of(config: XiheConfig) -> Family:
    return next(family for family in FAMILIES if family.implies.items() <= vars(config).items())


def choose_shell(shell: Shell, config: XiheConfig) -> str:
    stock = family_of(config).name
    if shell not in ("auto", "xihe", stock):
        raise UserError(f"this {'MoE' if config.use_moe else 'Dense'} model does not fit --shell {shell}. Use {stock}")
    return stock if shell == "auto" else shell


def shared_width(config: XiheConfig) -> int:
    """Qwen2-MoE always has a shared expert. A model without one gets a narrow one of zeros."""
    return config.intermediate_size * config.num_shared_experts or 64


# The config


def to_hf_config(shell: str, config: XiheConfig, context: int, dtype: str) -> dict[str, Any]:
    """Servers take `context` as their default."""
    if config.yarn:  # some take the factor from the ratio of the two lengths
        context = round(config.yarn["factor"] * config.yarn["original_max_position_embeddings"])
    theirs = {name: getattr(config, name) for name in _SAME_NAME}
    theirs |= {"max_position_embeddings": context, "torch_dtype": dtype}
    if shell == "xihe":
        classes = {
            "AutoConfig": "modeling_xihe.XiheHFConfig",
            "AutoModelForCausalLM": "modeling_xihe.XiheHFForCausalLM",
        }
        identity = {"model_type": "xihe", "architectures": ["XiheHFForCausalLM"], "auto_map": classes}
        return theirs | identity | {"native": vars(config)}
    family, scaling = family_of(config), config.rope_scaling
    theirs |= {"model_type": family.model_type, "architectures": [family.architecture]} | family.requires
    theirs |= {name: getattr(config, ours) for ours, name in family.renames.items()}
    # transformers 4 knows only the first two, and without them takes a base of 10000 in silence; 5 uses the third.
    theirs |= {"rope_theta": config.rope_theta} | ({"rope_scaling": scaling} if scaling else {})
    theirs["rope_parameters"] = {"rope_theta": config.rope_theta, "rope_type": "default"} | (scaling or {})
    return theirs | ({"shared_expert_intermediate_size": shared_width(config)} if config.use_moe else {})


def find_family(theirs: dict[str, Any]) -> Family:
    """A ValueError says why there is none."""
    if "auto_map" in theirs:
        raise ValueError("it brings remote code (auto_map), which Xihe never runs")
    if "quantization_config" in theirs:
        raise ValueError("it is quantised. Import the model that it was made from")
    if not (found := [family for family in FAMILIES if family.model_type == theirs.get("model_type")]):
        known = ", ".join(family.model_type for family in reversed(FAMILIES))
        raise ValueError(f"its model_type is {theirs.get('model_type')}, and model.py expresses only {known}")
    if (classes := theirs.get("architectures")) and found[0].architecture not in classes:
        raise ValueError(f"it is a {classes[0]}, not a {found[0].architecture}")
    return found[0]


def from_hf_config(theirs: dict[str, Any]) -> XiheConfig:
    """`theirs` has transformers' defaults filled in. A ValueError names what model.py cannot express."""
    family = find_family(theirs)
    if theirs.get("use_sliding_window") or set(theirs.get("layer_types") or []) - {"full_attention"}:
        raise ValueError("it attends through a sliding window, and model.py attends to the whole context")
    for name, value in family.requires.items():
        if theirs.get(name) not in (value, None):
            raise ValueError(f"it has {name} = {theirs[name]}, and model.py computes only {value}")
    rope = {name: theirs[name] for name in ("rope_theta", "partial_rotary_factor") if theirs.get(name)}
    rope |= theirs.get("rope_parameters") or theirs.get("rope_scaling") or {}
    rope["rope_type"] = kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _ROPE_KEYS:
        raise ValueError(f"its RoPE type is {kind}, and model.py has only {', '.join(_ROPE_KEYS)}")
    if missing := [name for name in _ROPE_KEYS[kind] if not rope.get(name)]:
        raise ValueError(f"its RoPE scaling has no {missing[0]}")
    if other := [name for name, value in _PLAIN_YARN.items() if rope.get(name) not in (value, None)]:
        raise ValueError(f"its YaRN has its own {other[0]}, and model.py computes only the default")
    if rope.get("factor", 1) < 1:
        raise ValueError("its RoPE scaling has a factor below 1")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("its RoPE turns only a part of each head (partial_rotary_factor)")
    ours = {name: theirs[name] for name in _SAME_NAME if theirs.get(name) is not None} | family.implies
    ours |= {name: theirs[their_name] for name, their_name in family.renames.items()}
    if "use_moe" in ours:
        ours["num_shared_experts"] = theirs["shared_expert_intermediate_size"] // ours["intermediate_size"]
    scaling = {name: rope[name] for name in _ROPE_KEYS[kind]} or None
    return XiheConfig(**ours, rope_theta=float(rope["rope_theta"]), rope_scaling=scaling)


# The tensors. Ours have their names, without `model.`


def hf_name(name: str) -> str:
    return name if name == "lm_head.weight" else f"model.{name}"


def to_hf_tensors(shell: str, config: XiheConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if shell == "qwen2moe":
        weights = qwen2moe_zeros(config, weights) | one_tensor_per_expert(weights)
    return {f"model.{name}" if shell == "xihe" else hf_name(name): weight for name, weight in weights.items()}


def from_hf_tensors(config: XiheConfig, theirs: dict[str, Tensor]) -> tuple[XiheConfig, dict[str, Tensor]]:
    """The config too, corrected by what the tensors show."""
    weights = {name.removeprefix("model."): w for name, w in theirs.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tie_word_embeddings and (head := weights.pop("lm_head.weight", None)) is not None:
        embeddings = weights.setdefault("embed_tokens.weight", head)
        if not torch.equal(head, embeddings):
            raise ValueError("its config ties the head to the embeddings, but it stores another head")
    if config.use_moe:  # an export's zeros stand for parts that the model lacks
        for part, without in ((".bias", {"qkv_bias": False}), (".shared_expert", {"num_shared_experts": 0})):
            if not any(tensor.any() for name, tensor in weights.items() if part in name):
                weights = {name: tensor for name, tensor in weights.items() if part not in name}
                config = replace(config, **without)
            elif part == ".bias":
                config = replace(config, qkv_bias=True)
    return config, stack_experts(weights)


def stack_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    experts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts[found[1] + found[3]][int(found[2])] = tensor
        else:
            weights[name] = tensor
    return weights | {name: torch.stack([each[e] for e in sorted(each)]) for name, each in experts.items()}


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
