"""QLoRA (Dettmers et al., 2023): LoRA on a base whose projections are stored in 4.13 bits a weight.

Each block of 64 weights is divided by its largest magnitude, and each weight then becomes the nearest of 16
levels, two to a byte. The blocks' scales are quantised in the same way, to 8 bits: the "double" quantisation.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xihe.adapters.lora import LoRA
from xihe.adapters.projections import PROJECTIONS, Projection, project, wrap
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheConfig, XiheForCausalLM, to_autocast_dtype

WEIGHT_BLOCK, SCALE_BLOCK = 64, 256
_AT_ONCE = 1 << 18  # weights. A whole matrix at once would take several fp32 copies of it

# NF4: quantiles of a normal distribution, scaled to [-1, 1], with an exact zero. From the paper's appendix.
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def scale_levels() -> Tensor:
    """A tiny float for the scales: seven decades, the smallest with one level and each next with twice as many."""
    magnitudes = torch.cat([10.0 ** (e - 6) * (0.1 + 0.9 * (torch.arange(2**e) + 0.5) / 2**e) for e in range(7)])
    return torch.cat([-magnitudes.flip(0), torch.zeros(1), magnitudes, torch.ones(1)])


def quantize(values: Tensor, levels: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Each value's nearest level, [blocks, block], and each block's scale, [blocks, 1]. Zeros fill the last block."""
    blocks = F.pad(values.flatten(), (0, -values.numel() % block)).view(-1, block)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    midpoints = (levels[:-1] + levels[1:]) / 2
    return torch.bucketize(blocks * (1 / scales.clamp(min=1e-38)), midpoints, out_int32=True).byte(), scales


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)  # not a buffer, which DDP would send again at every update


class NF4Projection(nn.Module):
    stays_eager = True  # torch.compile would notice the repeated work, and keep the full matrix after all

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.shape, self.bias = weight.shape, bias
        levels, self.scale_levels = torch.tensor(NF4_LEVELS), _frozen(scale_levels())
        parts = [quantize(part.float(), levels, WEIGHT_BLOCK) for part in weight.flatten().split(_AT_ONCE)]
        codes, scales = (torch.cat(columns) for columns in zip(*parts, strict=True))
        mean = scales.double().mean().float()  # the scales are all positive; centred, they use both signs
        scale_codes, scale_scales = quantize(scales - mean, self.scale_levels, SCALE_BLOCK)
        self.codes = _frozen(codes[:, 0::2] << 4 | codes[:, 1::2])  # [blocks, 32]
        self.scale_codes, self.scale_scales, self.mean = _frozen(scale_codes), _frozen(scale_scales), _frozen(mean)
        # [256] the two fp32 levels that each byte stands for, held as one int64, which is faster to look up than a row
        self.pair_levels = _frozen(torch.cartesian_prod(levels, levels).view(torch.int64).flatten())

    @property
    def weight(self) -> Tensor:
        return self.dequantize(torch.float32)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The full matrix, made anew each time and never kept."""
        scales = (self.scale_levels[self.scale_codes.int()] * self.scale_scales + self.mean).view(-1, 1)
        blocks = scales.new_empty(len(self.codes), WEIGHT_BLOCK, dtype=dtype)
        step = _AT_ONCE // WEIGHT_BLOCK if blocks.is_cpu else len(blocks)
        for part, codes, scale in zip(
            *(x[: len(blocks)].split(step) for x in (blocks, self.codes, scales)), strict=True
        ):
            pairs = self.pair_levels.expand(len(codes), -1).gather(1, codes.long())
            part.copy_(pairs.view(torch.float32).mul_(scale))
        return blocks.flatten()[: self.shape.numel()].view(self.shape)

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        y = _DequantizeAndProject.apply(x, self, ends)
        return y if self.bias is None else (y + self.bias).to(y.dtype)


class _DequantizeAndProject(torch.autograd.Function):
    """Autograd would hold every layer's full matrix until backward. This dequantises it a second time instead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: NF4Projection, ends: Tensor | None) -> Tensor:
        ctx.layer, ctx.ends = layer, ends
        x = to_autocast_dtype(x)
        return project(x, layer.dequantize(x.dtype), ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return project(gradient.contiguous(), ctx.layer.dequantize(gradient.dtype).mT, ctx.ends), None, None


def _in_4_bits(base: Projection) -> NF4Projection:
    return base if isinstance(base, NF4Projection) else NF4Projection(base.weight, getattr(base, "bias", None))


def quantized_model(config: XiheConfig, tensors: Iterable[tuple[str, Tensor]]) -> XiheForCausalLM:
    """Each projection is quantised as it arrives, so the full base is never in memory."""
    weights, projections = {}, {}
    for name, tensor in tensors:
        if name.endswith("_proj.weight"):
            projections[name.removesuffix(".weight")], tensor = NF4Projection(tensor), tensor.to("meta")
        weights[name] = tensor
    model = XiheForCausalLM.from_state_dict(config, weights)
    for name, projection in projections.items():
        projection.bias = getattr(model.get_submodule(name), "bias", None)
        model.set_submodule(name, projection)
    return model.eval()


@dataclass(kw_only=True)
class QLoRA(LoRA):
    title = "QLoRA"

    def attach(self, model: XiheForCausalLM, tokenizer: Tokenizer) -> XiheForCausalLM:
        wrap(model, PROJECTIONS, _in_4_bits)  # not the embeddings, norms, biases and routers
        return super().attach(model, tokenizer)
