"""x @ weight.T + bias for weights that no longer change, and so can be laid out once for the device's best kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xihe.base.devices import choose_dtype, cpu_has_bf16
from xihe.base.errors import UserError
from xihe.model import linear

DecodingDType = Literal["auto", "float32", "bfloat16", "float16", "int8"]
DTYPE_HELP = "precision of generation: auto is half where that is faster, float32 is exact, int8 is for a CPU"
Product = Callable[[Tensor], Tensor]  # from [T, in] to [T, out]


@dataclass(frozen=True)
class Precision:
    device: torch.device
    dtype: torch.dtype  # that a product rounds its input and output to
    int8: bool = False  # whether its weights are stored in 8 bits

    @classmethod
    def choose(cls, name: DecodingDType, device: torch.device, hidden_size: int) -> Self:
        if name != "int8":
            return cls(device, choose_dtype(name, device, hidden_size))
        if device.type != "cpu":
            raise UserError(f"--dtype int8 is for a CPU. On {device}, leave it out, or add --device cpu")
        return cls(device, torch.bfloat16 if cpu_has_bf16() else torch.float32, int8=True)

    def __str__(self) -> str:
        return "int8" if self.int8 else str(self.dtype).removeprefix("torch.")

    @property
    def small_dtype(self) -> torch.dtype:
        """Of attention and of an adapter's thin matrices. A CPU does such small work faster in fp32."""
        return torch.float32 if self.device.type == "cpu" else self.dtype

    def product(self, weight: Tensor, bias: Tensor | None = None) -> Product:
        bias = None if bias is None else bias.detach().to(self.device, self.dtype)
        if self.int8 and weight.size(1) % 16 == 0:  # the kernel takes 16 inputs at a time
            return _int8(weight.detach().float(), bias, self.dtype)
        weight = weight.detach().to(self.device, self.dtype)
        return (_packed if weight.is_cpu and has_onednn() else _plain)(weight, bias)

    def head(self, weight: Tensor, rows: Tensor) -> Product:
        """`rows` is the weight again, on the device and in `dtype`. For a tied head, these are the embeddings."""
        product = self.product(weight)
        is_exact = self.dtype == torch.float32 and not self.int8
        return product if is_exact else lambda x: _exact_at_the_top(product(x).float(), x, rows)


def _exact_at_the_top(logits: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """Compute the highest logits again in fp32. bf16 rounds a logit of 40 to a quarter, so the best would often tie."""
    size = math.gcd(len(weight), 64)  # the best tokens are in the best blocks, and a short list is far quicker to rank
    count = min(8, len(weight) // size)
    blocks = logits.unflatten(1, (-1, size)).amax(dim=2).topk(count).indices
    ids = torch.arange(size, device=logits.device).add(blocks[:, :, None], alpha=size).flatten(1)
    ids = ids.gather(1, logits.gather(1, ids).topk(count).indices)
    return logits.scatter_(1, ids, (F.embedding(ids, weight) * hidden[:, None]).sum(dim=2))


def foreign_dtype(name: DecodingDType, device: torch.device) -> torch.dtype:
    """For a model that transformers runs."""
    if name == "int8":
        raise UserError("--dtype int8 needs a model of Xihe's own. import_model.py makes one")
    return choose_dtype(name, device)


def _plain(weight: Tensor, bias: Tensor | None) -> Product:
    return lambda x: linear(x.to(weight.dtype), weight, False, bias)


def has_onednn() -> bool:
    """On other processors, torch either lacks oneDNN or has no use for its layout."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _packed(weight: Tensor, bias: Tensor | None) -> Product:
    """F.linear rearranges the weight for oneDNN at every call. These two operations are what torch.compile uses."""
    packed, multiply = torch.ops.mkldnn._reorder_linear_weight(weight), torch.ops.mkldnn._linear_pointwise.default
    dtype = weight.dtype

    def product(x: Tensor) -> Tensor:
        x, rows = x.type(dtype), x.shape[0]
        if rows <= 8 or not (padding := -rows % (4 if rows <= 64 else 16)):  # each number of rows needs its own kernel
            return multiply(x, packed, bias, "none", (), "")
        return multiply(F.pad(x, (0, 0, 0, padding)), packed, bias, "none", (), "")[:rows]

    return product


def _int8(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    """Each row of the weight is rounded to 255 levels. Inputs are not: a few of their channels dwarf the rest."""
    scales = (weight.abs().amax(dim=1).clamp(min=1e-30) / 127).bfloat16()
    levels = (weight / scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)

    def product(x: Tensor) -> Tensor:
        if 0 < x.shape[0] <= 48:
            y = torch._weight_int8pack_mm(x.bfloat16().contiguous(), levels, scales).type(dtype)
        else:  # so many rows repay a full matrix
            y = F.linear(x.type(dtype), levels.type(dtype)).mul_(scales)
        return y if bias is None else y.add_(bias)

    return product
