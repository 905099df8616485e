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
from xihe.model import GroupedLinear, Linear, MoE, Packing, XiheConfig, XiheForCausalLM, rope_angles, rotate

T = TypeVar("T")
MOST_TO_EXPAND = 500_000_000  # weights. A larger QLoRA base stays in 4 bits, which is slower but is what fits
_in_use: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


@torch.no_grad()
def for_decoding(
    model: XiheForCausalLM, device: torch.device, dtype: DecodingDType = "auto", base: Hashable = None
) -> XiheForCausalLM:
    """`model` is left as it is. Copies that name the same `base` share its weights, whatever their adapters."""
    four_bit = sum(module.shape.numel() for module in model.modules() if isinstance(module, NF4Projection))
    precision = Precision.choose(dtype, device, model.config.hidden_size)
    builder = _Builder(precision, (base or object(), precision, bool(four_bit)), four_bit > MOST_TO_EXPAND)
    fused = builder.moved(model, "", leave_out=("embed_tokens", "layers", "lm_head"))
    table = builder.table("embeddings", model.embed_tokens.weight)
    fused.embed_tokens = _Call(lambda ids: F.embedding(ids, table))
    can_fuse = _can_fuse(model.layers[0], model.config, device)
    fused.layers = nn.ModuleList(
        FusedBlock(block, model.config, builder) if can_fuse else builder.moved(block, str(layer))
        for layer, block in enumerate(model.layers)
    )
    if can_fuse:
        fused.norm.forward = _rms_norm(fused.norm.weight, model.config.rms_norm_eps)
    rows = builder.table("untied", model.head_weight) if model.lm_head else table
    fused.head = builder.shared("head", lambda: precision.head(model.head_weight, rows))
    fused.cache_dtype = precision.small_dtype
    return fused.eval()


def is_for_decoding(model: XiheForCausalLM) -> bool:
    return isinstance(model.embed_tokens, _Call)


def _can_fuse(block: Any, config: XiheConfig, device: torch.device) -> bool:
    """Whether FusedBlock computes what the block does. It may not after a change to model.py or to an adapter."""
    builder = _Builder(Precision(device, torch.float32), object(), keeps_4_bits=False)
    x = torch.randn(3, config.hidden_size, generator=torch.Generator().manual_seed(0)).to(device)
    packing = Packing([3], device)
    inputs = (rope_angles(packing.positions, config, x.dtype), packing, None)
    expected, _ = builder.moved(block, "0").eval()(x, *inputs)
    try:
        found, _ = FusedBlock(block, config, builder)(x, *inputs)
    except (AttributeError, RuntimeError):  # it has other parts, or other shapes
        return False
    return bool((found - expected).norm() <= 1e-4 * (expected - x).norm())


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

    def table(self, name: str, weight: Tensor) -> Tensor:
        return self.shared(name, lambda: weight.detach().to(self.precision.device, self.precision.dtype))

    def joined(self, name: str, *projections: Any) -> Product:
        """One product for these projections, with their outputs side by side."""
        bases: list[Any] = [one.base if isinstance(one, AdaptedProjection) else one for one in projections]

        def make() -> Product:
            if self._keeps_4_bits:
                moved, dtype = [self.moved(base, name) for base in bases], self.precision.dtype
                return lambda x: torch.cat([base(x.to(dtype)) for base in moved], dim=1)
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
            dtype = self.precision.small_dtype
            a, b = a.T.to(dtype), b.T.contiguous().to(dtype)
            return lambda x: base(x).type(dtype).addmm_(x.type(dtype).mm(a), b)
        if isinstance(adapted, BiasedProjection):
            bias = torch.cat(each("bias", torch.zeros))
            return lambda x: base(x).add_(bias)
        if isinstance(adapted, ScaledOutput | ScaledInput):
            scale, scales_output = torch.cat(each("scale", torch.ones)), isinstance(adapted, ScaledOutput)
            return lambda x: base(x).mul_(scale) if scales_output else base(x * scale)
        if adapted is not None:
            raise RuntimeError(f"{type(adapted).__name__} cannot be joined with other projections")
        return base

    def moved(self, module: Any, name: str, leave_out: Sequence[str] = ()) -> Any:
        """The module's own code on the device, in fp32, but for the products of its projections."""
        expands = isinstance(module, NF4Projection) and not self._keeps_4_bits
        if "_proj" in name and (expands or isinstance(module, Linear | GroupedLinear)):
            return _Call(self.shared(name.removesuffix(".base"), lambda: self._in_fp32(module)))
        if isinstance(module, nn.RNNBase):  # it keeps a list of its weights, which only its own methods renew
            return copy.deepcopy(module).to(self.precision.device)
        clone, device = copy.copy(module), self.precision.device
        clone._parameters, clone._buffers = (
            {key: x if x is None else x.detach().to(device) for key, x in tensors.items()}
            for tensors in (module._parameters, module._buffers)
        )
        clone._modules = {
            key: self.moved(child, f"{name}.{key}") for key, child in module.named_children() if key not in leave_out
        }
        return clone

    def _in_fp32(self, projection: Any) -> Callable[..., Tensor]:
        """Called as a Linear is, or with `ends` as a GroupedLinear is."""
        weight, bias = projection.weight, getattr(projection, "bias", None)
        experts = [self.precision.product(matrix, bias) for matrix in weight.view(-1, *weight.shape[-2:])]

        def project(x: Tensor, ends: Tensor | None = None) -> Tensor:
            parts = x.tensor_split([] if ends is None else ends.tolist()[:-1])
            return torch.cat([expert(part) for expert, part in zip(experts, parts, strict=True) if len(part)]).float()

        return project


def _outputs(projection: Any) -> int:
    return (projection.shape if isinstance(projection, NF4Projection) else projection.weight.shape)[0]


class FusedBlock(nn.Module):
    """A Block. Its parts are functions and not modules, which would each take microseconds to find and to call."""

    def __init__(self, block: Any, config: XiheConfig, builder: _Builder) -> None:
        super().__init__()
        attention, mlp, device = block.self_attn, block.mlp, builder.precision.device
        heads, kv_heads, layer = config.num_attention_heads, config.num_key_value_heads, attention.layer
        self.layer, self.head_dim, self.dtype = layer, config.head_dim, builder.precision.small_dtype
        self.qk_and_v, self.q_and_k = (heads + kv_heads, kv_heads), (heads, kv_heads)

        def norm(*modules: Any) -> Callable[[Tensor], Tensor]:
            return _rms_norm(torch.stack([one.weight for one in modules]).to(device), config.rms_norm_eps)

        self.attention_norm, self.mlp_norm = norm(block.input_layernorm), norm(block.post_attention_layernorm)
        self.qk_norm = norm(*[attention.q_norm] * heads, *[attention.k_norm] * kv_heads) if config.qk_norm else None
        self.qkv = builder.joined(f"{layer}.qkv", attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = builder.joined(f"{layer}.output", attention.o_proj)
        self.moe = builder.moved(mlp, f"{layer}.mlp") if isinstance(mlp, MoE) else None
        if self.moe is None:
            self.gate_and_up = builder.joined(f"{layer}.gate_and_up", mlp.gate_proj, mlp.up_proj)
            self.down = builder.joined(f"{layer}.down", mlp.down_proj)

    def forward(
        self, x: Tensor, rope: tuple[Tensor, Tensor], packing: Packing, prefix: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        tokens = x.shape[0]
        qkv = self.qkv(self.attention_norm(x)).type(self.dtype).view(tokens, -1, self.head_dim)
        qk, v = qkv.split_with_sizes(self.qk_and_v, 1)
        qk = rotate(self.qk_norm(qk.float()) if self.qk_norm else qk, *rope)
        q, k = qk.type(self.dtype).split_with_sizes(self.q_and_k, 1)
        x = x + self.output(packing.attend(self.layer, q, k, v, prefix).reshape(tokens, -1))
        if self.moe is not None:
            y, balance = self.moe(self.mlp_norm(x), packing)
            return x.add_(y), balance
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, 1)
        return x.add_(self.down(F.silu(gate).mul_(up))), None


def _rms_norm(weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
    """x / sqrt(mean(x^2) + eps) = sqrt(n) x / hypot(|x|, sqrt(n eps)), which takes a CPU half the operations."""
    size = weight.size(-1)
    weight, floor = weight * size**0.5, weight.new_tensor((size * eps) ** 0.5)
    return lambda x: x.mul(weight).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))
