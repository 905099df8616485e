"""vLLM is not run. These hold an export against the names, shapes and settings that its model classes read."""

import json

import pytest
from safetensors.torch import load_file

import convert_model
from tests.support import MOE, random_model, save_model, train_adapter

SHAPE = {"vocab_size": 6400, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
dense_and_moe = pytest.mark.parametrize("kind", [{"intermediate_size": 24}, MOE], ids=["dense", "moe"])


def swiglu(stem, width):
    return {f"{stem}.gate_proj": (width, 32), f"{stem}.up_proj": (width, 32), f"{stem}.down_proj": (32, width)}


def projections(kind):
    """Of one layer. vLLM fuses them as it loads, and looks for them apart, each expert under its own number."""
    shapes = {f"self_attn.{name}_proj": (rows, 32) for name, rows in zip("qkvo", (32, 16, 16, 32), strict=True)}
    for stem in ["mlp.shared_expert", *(f"mlp.experts.{e}" for e in range(4))] if kind is MOE else ["mlp"]:
        shapes |= swiglu(stem, kind["intermediate_size"])
    return shapes


def in_layers(shapes):
    return {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in shapes.items()}


def shapes_in(path):
    return {name: tuple(tensor.shape) for name, tensor in load_file(path).items()}


@dense_and_moe
def test_the_base_and_its_lora_have_exactly_what_vllm_reads(tmp_path, chats, kind):
    save_model(random_model(**SHAPE, **kind), tmp_path)
    train_adapter(tmp_path, chats, "lora", max_steps=1, max_seq_len=128, lora_rank=4, lora_alpha=12.0)
    folder = tmp_path / "hf"
    options = convert_model.Options(save_dir=tmp_path, peft_method="lora", merge=False, output_path=folder)
    convert_model.main(options)

    layer = projections(kind) | {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    layer = {f"{name}.weight": shape for name, shape in layer.items()}
    settings = SHAPE | {
        "architectures": ["LlamaForCausalLM"],
        "intermediate_size": kind["intermediate_size"],
        "num_hidden_layers": 2,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,  # so no lm_head
        "max_position_embeddings": 128,
        "rope_theta": 1e6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "torch_dtype": "float32",
    }
    if kind is MOE:
        layer |= {"mlp.gate.weight": (4, 32), "mlp.shared_expert_gate.weight": (1, 32)}
        layer |= {"self_attn.q_proj.bias": (32,), "self_attn.k_proj.bias": (16,), "self_attn.v_proj.bias": (16,)}
        settings |= {
            "architectures": ["Qwen2MoeForCausalLM"],
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 16,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "qkv_bias": True,
        }
    outer = {"model.embed_tokens.weight": (6400, 32), "model.norm.weight": (32,)}
    assert shapes_in(folder / "model.safetensors") == in_layers(layer) | outer
    config = json.loads((folder / "config.json").read_bytes())
    assert {name: config[name] for name in settings} == settings

    assert shapes_in(folder / "adapter" / "adapter_model.safetensors") == {
        f"base_model.model.{name}.lora_{half}.weight": shape
        for name, (rows, columns) in in_layers(projections(kind)).items()
        for half, shape in {"A": (4, columns), "B": (rows, 4)}.items()
    }
    adapter = json.loads((folder / "adapter" / "adapter_config.json").read_bytes())
    assert (adapter["r"], adapter["lora_alpha"], adapter["bias"]) == (4, 12, "none")
    assert set(adapter["target_modules"]) == {name.rpartition(".")[2] for name in projections(kind)}
