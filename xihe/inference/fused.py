"""A copy of a model that only decodes, and does so in few operations. model.py shows what it computes.

With a few rows, a pass spends its time on reading weights and on calling kernels. So the weights are stored small,
and projections with one input are joined. The sum that runs through the layers stays in fp32.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xihe.adapters.bitfit import BiasedProjection
from xihe.adapters.ia3 import ScaledInput, ScaledOutput
from xihe.adapters.lora import LoRAProjection
from xihe.adapters.projections import AdaptedProjection
from xihe.adapters.qlora import NF4Projection
from xihe.inference.products import DecodingDType, Precision, Product
from xihe.model import GroupedLinear, Linear, MoE, Packing, XiheConfig, XiheForCausalLM, rotate

T = TypeVar("T")
MOST_TO_EXPAND = 500_000_000  # weights. A larger QLoRA base stays in 4 bits, which is slower but is what fits
_in_use: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


def for_decoding(
    model: XiheForCausalLM, device: torch.device, dtype: DecodingDType = "auto", base: Hashable = None
) -> XiheForCausalLM:
    """`model` is left as it is. Copies that name the same `base` share its weights, whatever their adapters."""
    four_bit = sum(module.shape.numel() for module in model.modules() if isinstance(module, NF4Projection))
    precision = Precision.choose(dtype, device, model.config.hidden_size)
    builder = _Builder(precision, (base or object(), precision, bool(four_bit)), four_bit > MOST_TO_EXPAND)
    with torch.no_grad():
        fused = builder.moved(model, "", leave_out=("embed_tokens", "layers", "lm_head"))
        table = builder.shared("embeddings", lambda: model.embed_tokens.weight.detach().to(device, precision.dtype))
        fused.embed_tokens = _Call(lambda ids: F.embedding(ids, table))
        fused.layers = nn.ModuleList(FusedBlock(block, model.config, builder) for block in model.layers)
        head = builder.shared("head", lambda: precision.product(model.head_weight))
    fused.head = lambda hidden: head(hidden.to(precision.dtype))
    fused.cache_dtype, fused.precision = precision.dtype, precision
    return fused.eval()


def is_for_decoding(model: XiheForCausalLM) -> bool:
    return isinstance(model.layers[0], FusedBlock)


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


class _Builder:
    def __init__(self, precision: Precision, base: Hashable, keeps_4_bits: bool) -> None:
        self.precision, self._base, self._keeps_4_bits = precision, base, keeps_4_bits

    def shared(self, name: str, make: Callable[[], T]) -> T:
        if (found := _in_use.get((self._base, name))) is None:
            found = _in_use[self._base, name] = make()
        return found

    def joined(self, name: str, *projections: Any) -> Product:
        """One product for these projections, with their outputs side by side."""
        bases = [one.base if isinstance(one, AdaptedProjection) else one for one in projections]

        def make() -> Product:
            if self._keeps_4_bits:
                moved = [self.moved(base, name) for base in bases]
                return lambda x: torch.cat([base(x) for base in moved], dim=1)
            biases = [base.bias for base in bases if base.bias is not None]
            weight = torch.cat([base.weight for base in bases])
            return self.precision.product(weight, torch.cat(biases) if biases else None)

        return self._adapted(self.shared(name, make), projections)

    def _adapted(self, base: Product, projections: Sequence[Any]) -> Product:
        """What the adapter does to each of the projections, done to all at once."""
        adapted = next((one for one in projections if isinstance(one, AdaptedProjection)), None)

        def each(attribute: str, otherwise: Callable[[int], Tensor]) -> list[Tensor]:
            return [
                (getattr(one, attribute) if isinstance(one, AdaptedProjection) else otherwise(_outputs(one)))
                .detach()
                .to(self.precision.device)
                for one in projections
            ]

        if isinstance(adapted, LoRAProjection):
            a = torch.cat(each("A", lambda _: torch.zeros(0, adapted.in_features)))
            b = torch.block_diag(*each("B", lambda outputs: torch.zeros(outputs, 0))) * adapted.scale
            down, up = (self.precision.product(matrix, may_quantize=False) for matrix in (a, b))
            return lambda x: base(x).add_(up(down(x)))
        if isinstance(adapted, BiasedProjection):
            bias = torch.cat(each("bias", torch.zeros))
            return lambda x: base(x).add_(bias)
        if isinstance(adapted, ScaledOutput | ScaledInput):
            scale, scales_output = torch.cat(each("scale", torch.ones)), isinstance(adapted, ScaledOutput)
            return lambda x: base(x).mul_(scale) if scales_output else base((x * scale).to(x.dtype))
        if adapted is not None:
            raise NotImplementedError(f"{type(adapted).__name__} cannot be joined with other projections")
        return base

    def moved(self, module: Any, name: str, leave_out: Sequence[str] = ()) -> Any:
        """The module's own code on the device, in fp32, but for the products of its projections."""
        expands = isinstance(module, NF4Projection) and not self._keeps_4_bits
        if "_proj" in name and (expands or isinstance(module, Linear | GroupedLinear)):
            return _Call(self.shared(name, lambda: self._in_fp32(module.weight)))
        if isinstance(module, nn.RNNBase):  # it keeps a list of its weights, which only its own methods renew
            return copy.deepcopy(module).to(self.precision.device)
        clone, device = copy.copy(module), self.precision.device
        clone._parameters = {key: x if x is None else x.detach().to(device) for key, x in module._parameters.items()}
        clone._modules = {
            key: self.moved(child, f"{name}.{key}") for key, child in module.named_children() if key not in leave_out
        }
        return clone

    def _in_fp32(self, weight: Tensor) -> Callable[..., Tensor]:
        """Called as a Linear is, or with `ends` as a GroupedLinear is."""
        dtype = self.precision.dtype
        experts = [self.precision.product(matrix) for matrix in weight.view(-1, *weight.shape[-2:])]

        def project(x: Tensor, ends: Tensor | None = None) -> Tensor:
            parts = x.to(dtype).tensor_split([] if ends is None else ends.tolist()[:-1])
            return torch.cat([expert(part) for expert, part in zip(experts, parts, strict=True) if len(part)]).float()

        return project


def _outputs(projection: Any) -> int:
    return int(
        getattr(projection, "shape", None)[0] if isinstance(projection, NF4Projection) else len(projection.weight)
    )


class FusedBlock(nn.Module):
    """A Block. Its parts are functions and not modules, which would each take microseconds to find and to call."""

    def __init__(self, block: Any, config: XiheConfig, builder: _Builder) -> None:
        super().__init__()
        attention, mlp, precision = block.self_attn, block.mlp, builder.precision
        self.layer = layer = attention.layer
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.heads, self.turned_and_values = (heads, kv_heads), (heads + kv_heads, kv_heads)
        self.head_dim, self.dtype = config.head_dim, precision.dtype

        def norm(weight: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
            return _rms_norm(weight.detach().to(precision.device), config.rms_norm_eps, dtype)

        self.attention_norm = norm(block.input_layernorm.weight, self.dtype)
        self.qkv = builder.joined(f"{layer}.qkv", attention.q_proj, attention.k_proj, attention.v_proj)
        self.qk_norm = None
        if config.qk_norm:
            weights = [attention.q_norm.weight] * heads + [attention.k_norm.weight] * kv_heads
            self.qk_norm = norm(torch.stack(weights), torch.float32)
        self.output = builder.joined(f"{layer}.output", attention.o_proj)
        self.moe = builder.moved(mlp, f"{layer}.mlp") if isinstance(mlp, MoE) else None
        self.mlp_norm = norm(block.post_attention_layernorm.weight, torch.float32 if self.moe else self.dtype)
        if not self.moe:
            self.gate_and_up = builder.joined(f"{layer}.gate_and_up", mlp.gate_proj, mlp.up_proj)
            self.down = builder.joined(f"{layer}.down", mlp.down_proj)

    def forward(
        self, x: Tensor, rope: tuple[Tensor, Tensor], packing: Packing, prefix: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        tokens = x.shape[0]
        qk, v = (
            self.qkv(self.attention_norm(x)).view(tokens, -1, self.head_dim).split_with_sizes(self.turned_and_values, 1)
        )
        q, k = rotate(self.qk_norm(qk) if self.qk_norm else qk, *rope).to(v.dtype).split_with_sizes(self.heads, 1)
        x = x + self.output(packing.attend(self.layer, q, k, v, prefix).view(tokens, -1))
        if self.moe:
            y, balance = self.moe(self.mlp_norm(x), packing)
            return x.add_(y), balance
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, 1)
        return x.add_(self.down(F.silu(gate).mul_(up))), None


def _rms_norm(weight: Tensor, eps: float, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    size = weight.size(-1)
    return lambda x: F.rms_norm(x.float(), (size,), None, eps).mul_(weight).to(dtype)
