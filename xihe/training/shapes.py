"""A new model's shape: what it costs, how much data suits it, and the shapes that --size and --minutes choose among."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from xihe.base.errors import UserError
from xihe.model import XiheConfig

HEAD_SIZE = 64  # which vLLM and FlashAttention both take
WIDTHS = [*range(64, 1024, 64), *range(1024, 4097, 128)]


def build_config(fields: dict[str, Any]) -> XiheConfig:
    try:
        return XiheConfig(**fields)
    except ValueError as error:
        raise UserError(f"this shape cannot be built: {error}") from None


def block_parameters(config: XiheConfig, experts: int) -> int:
    """Of all the blocks' matrices. A MoE has or uses this many routed `experts`."""
    hidden = config.hidden_size
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    mlps = experts + config.num_shared_experts if config.use_moe else 1
    gates = config.num_routed_experts + bool(config.num_shared_experts) if config.use_moe else 0
    return config.num_hidden_layers * hidden * (attention + 3 * mlps * config.intermediate_size + gates)


def count_parameters(config: XiheConfig) -> int:
    embeddings, norms = config.vocab_size * (1 if config.tie_word_embeddings else 2), 2 * config.num_hidden_layers + 1
    return block_parameters(config, config.num_routed_experts) + (embeddings + norms) * config.hidden_size


def name_by_size(config: XiheConfig) -> str:
    millions = count_parameters(config) / 1e6
    size = f"{millions:.0f}M" if millions >= 1 else f"{millions * 1000:.0f}K"
    return f"Xihe-{size}-MoE" if config.use_moe else f"Xihe-{size}"


def training_flops(config: XiheConfig, length: float) -> float:
    """For a token in a sample of this length: the weights' matrix multiplications, and causal attention."""
    others = config.hidden_size * (config.num_hidden_layers * length + config.vocab_size)
    return 6.0 * (block_parameters(config, config.num_experts_per_topk) + others)


def suitable_tokens(config: XiheConfig) -> float:
    """With fewer, a smaller model would do better in the same time; with more, a larger one.

    For each weight that a token meets in the blocks, that is 4 tokens at a million weights, and 10 at 100 million.
    """
    return 4e6 * (block_parameters(config, config.num_experts_per_topk) / 1e6) ** 1.2


def nearest_shape(shapes: Sequence[XiheConfig], ratio: Callable[[XiheConfig], float]) -> XiheConfig:
    """The one whose `ratio` is nearest to 1. Of those that come about as near, it has the most usual proportions."""

    def distance(shape: XiheConfig) -> float:
        return abs(math.log(ratio(shape))) + 0.2 * abs(math.log(shape.hidden_size / shape.num_hidden_layers / 56))

    return min(shapes, key=distance)


def candidate_shapes(given: dict[str, Any]) -> list[XiheConfig]:
    """Shapes of the usual proportions, about a layer for each 64 of width, with the `given` fields as they are."""
    shapes = []
    for fields in (tried := [usual | given for usual in _usual_shapes(given)]):
        with suppress(ValueError):
            shapes.append(XiheConfig(**fields))
    return shapes or [build_config(tried[0])]


def _usual_shapes(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for width in [given["hidden_size"]] if "hidden_size" in given else WIDTHS:
        wide_heads = [count for count in range(1, width // HEAD_SIZE + 1) if width % (2 * count) == 0]
        heads = given.get("num_attention_heads") or max(wide_heads, default=1)
        kv_heads = max(count for count in range(1, max(heads // 3, 2) + 1) if heads % count == 0)
        depths = range(1, 129) if "hidden_size" in given else range(max(1, width // 80), width // 40 + 1)
        for depth in [given["num_hidden_layers"]] if "num_hidden_layers" in given else depths:
            yield {
                "hidden_size": width,
                "num_hidden_layers": depth,
                "num_attention_heads": heads,
                "num_key_value_heads": kv_heads,
            }
