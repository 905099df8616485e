import bitsandbytes.functional as bnb
import pytest
import torch
from torch import nn

from tests.support import MOE, random_adapter, random_model
from xihe.adapters.projections import project
from xihe.adapters.qlora import NF4Projection, QLoRA, scale_levels
from xihe.model import GroupedLinear, XiheConfig, XiheForCausalLM
from xihe.training.compiler import parts_to_compile


@pytest.mark.parametrize("shape", [(192, 256), (3, 40, 72), (10, 10)])
def test_codes_and_scales_are_those_of_bitsandbytes(shape):
    weight = torch.randn(shape, generator=torch.manual_seed(0)) * torch.rand(shape[-2], 1)
    ours = NF4Projection(weight)
    codes, state = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    assert torch.equal(ours.codes.flatten()[: codes.numel()], codes.flatten())
    torch.testing.assert_close(scale_levels(), state.state2.code)
    torch.testing.assert_close(ours.scale_scales.flatten(), state.state2.absmax)
    # Its CPU kernel finds the 8-bit codes in a coarse table, so one that is nearly a tie may fall the other way.
    distance = (ours.scale_codes.flatten()[: len(state.absmax)].int() - state.absmax.int()).abs()
    assert distance.max() <= 1 and distance.float().mean() < 0.02
    theirs = bnb.dequantize_4bit(codes, state).view(shape)
    assert (ours.weight - theirs).norm() < 2e-3 * theirs.norm() < (ours.weight - weight).norm()


def test_a_matrix_of_zeros_stays_zeros():
    assert torch.equal(NF4Projection(torch.zeros(8, 16)).weight, torch.zeros(8, 16))


@pytest.mark.parametrize("ends", [None, torch.tensor([2, 2, 5], dtype=torch.int32)], ids=["plain", "experts"])
def test_the_hand_written_backward_equals_autograds(ends):
    base = nn.Linear(16, 24) if ends is None else GroupedLinear(3, 16, 24)
    layer = NF4Projection(torch.randn_like(base.weight))
    x, upstream = torch.randn(5, 16, requires_grad=True), torch.randn(5, 24)
    ours = torch.autograd.grad(layer(x, ends), x, upstream)
    torch.testing.assert_close(ours, torch.autograd.grad(project(x, layer.weight, ends), x, upstream))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_no_full_matrix_is_kept_for_backward(kind, compiled):
    def matrices_kept(method):
        model = random_adapter(
            random_model(**kind | {"intermediate_size": 48, "num_hidden_layers": 1}), method, lora_rank=16
        )
        for part in parts_to_compile(model) if compiled else []:
            part.compile(dynamic=True, backend="aot_eager")
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            model(torch.arange(5))
        return sum(size in (32 * 48, 4 * 32 * 48) for size in sizes)

    assert matrices_kept("lora") >= 3
    assert matrices_kept("qlora") == 0
    torch.compiler.reset()


def test_the_106m_base_takes_under_a_fifth_of_its_fp32_size(tokenizer):
    shape = {"hidden_size": 768, "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 4}
    with torch.device("meta"):
        model = XiheForCausalLM(XiheConfig(**shape))
    full = sum(weight.nbytes for weight in model.parameters())
    model.layers = model.layers[:1].to_empty(device="cpu")  # the blocks are alike, so quantise one for real
    for weight in model.layers.parameters():
        nn.init.normal_(weight)
    QLoRA().apply(model, tokenizer)
    block = sum(tensor.nbytes for name, tensor in model.layers.state_dict().items() if name[-2:] not in (".A", ".B"))
    assert 16 * block + model.embed_tokens.weight.nbytes + model.norm.weight.nbytes <= 0.2 * full
