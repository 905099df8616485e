"""The models that the benchmarks use, their arithmetic, and how fast the machine could do it."""

import random
import time
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch

from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheConfig, XiheForCausalLM
from xihe.store.artifact import Description, RoleFacts
from xihe.store.checkpoint import Checkpoint


def _shape(hidden: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (hidden, layers, heads, kv_heads), strict=True))


SHAPES = {
    "tiny": _shape(64, 2, 2, 1),
    "1.2M": _shape(128, 2, 2, 2),
    "4.6M": _shape(256, 4, 4, 2),
    "106M": _shape(768, 16, 12, 4),
    "147M-MoE": _shape(512, 8, 8, 2) | {"use_moe": True},
    "Qwen3-0.6B": _shape(1024, 28, 16, 8)
    | {"head_dim": 128, "intermediate_size": 3072, "qk_norm": True, "vocab_size": 151936, "vocab_padding": 145536},
}


@cache
def _words() -> list[str]:
    tokenizer = Tokenizer.load()
    return [word for word in (tokenizer.decode([token]) for token in range(tokenizer.vocab_size)) if word.isalpha()]


def random_words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_words(), k=count))


def store_random_model(config: XiheConfig, folder: Path) -> Checkpoint:
    torch.manual_seed(0)
    model = XiheForCausalLM(config)
    for weight in model.parameters():
        if not weight.any():  # a new model's blocks do nothing, so a mixed-up cache would not change its answers
            torch.nn.init.normal_(weight, std=weight.size(-1) ** -0.5)
    checkpoint = Checkpoint(folder, "Random", "Instruct")
    facts = RoleFacts(True, 2048, config.rope_theta)
    checkpoint.store(model.state_dict(), Description(config, Tokenizer.load(), facts))
    return checkpoint


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the best of a few large matrix multiplications."""
    scale, rates = 4 if device.type == "cuda" else 1, []
    for rows, inner, columns in ((4096, 256, 704), (4096, 768, 2048), (2048, 2048, 2048)):
        a, b = (torch.randn(size * scale, inner * scale, device=device, dtype=dtype) for size in (rows, columns))
        product, seconds = a @ b.T, []
        for _ in range(7):
            began = time.perf_counter()
            for _ in range(scale**2):
                torch.mm(a, b.T, out=product)
            product[0, 0].item()  # waits for a GPU
            seconds.append((time.perf_counter() - began) / scale**2)
        rates.append(2 * a.numel() * len(b) / median(seconds))
    return max(rates)
