import gc

import pytest
import torch

from tests.support import MOE, random_adapter, random_model
from xihe.adapters import METHODS
from xihe.adapters.lora import LoRAProjection
from xihe.base.devices import cpu_has_bf16
from xihe.base.errors import UserError
from xihe.inference import fused, products
from xihe.inference.fused import for_decoding
from xihe.inference.products import Precision
from xihe.model import MLP

CPU = torch.device("cpu")
KINDS = {"llama": {}, "qwen2": {"qkv_bias": True}, "qwen3": {"qk_norm": True, "head_dim": 16}, "moe": MOE}
KINDS["untied"] = {"tie_word_embeddings": False}
IDS = torch.arange(100, 124)


@torch.inference_mode()
def decoded(model):
    """The logits of IDS: two rows' prompts, and then a token at a time."""
    cache = model.new_cache(2, len(IDS))
    first = model(torch.cat([IDS[:3], IDS[:18]]), [3, 18], cache=cache).logits[3:]
    return torch.cat([first, *(model(token, [0, 1], cache=cache).logits for token in IDS[18:, None])]).float()


def assert_decodes_as(copy, model):
    torch.testing.assert_close(decoded(copy), model(IDS).logits.detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", [None, *METHODS])
def test_the_copy_computes_what_the_model_does(kind, method):
    model = random_model(vocab_size=6400, **KINDS[kind])
    model = random_adapter(model, method).eval() if method else model
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    assert_decodes_as(copy := for_decoding(model, CPU, "float32"), model)
    assert isinstance(copy.layers[0], fused.FusedBlock)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_an_adapter_on_some_projections_leaves_the_others_alone(method):
    model = random_adapter(random_model(vocab_size=6400), method, target_modules="v_proj,up_proj", lora_dropout=0.5)
    assert_decodes_as(for_decoding(model.train(), CPU), model.eval())


@pytest.mark.parametrize("kind", ["qwen2", "moe"])
def test_a_large_qlora_base_stays_in_4_bits(kind, monkeypatch):
    model = random_adapter(random_model(vocab_size=6400, **KINDS[kind]), "qlora").eval()
    sizes, product = [], Precision.product
    monkeypatch.setattr(fused, "MOST_TO_EXPAND", 100)
    monkeypatch.setattr(fused, "_can_fuse", lambda *_: True)  # which expands one block for a moment
    monkeypatch.setattr(Precision, "product", lambda *a, **k: sizes.append(a[1].shape) or product(*a, **k))
    assert_decodes_as(for_decoding(model, CPU), model)
    assert sizes == [(6400, 32)]  # the head


def test_the_plain_product_gives_the_same(monkeypatch):
    monkeypatch.setattr(products, "has_onednn", lambda: False)
    model = random_adapter(random_model(vocab_size=6400, qkv_bias=True), "lora").eval()
    assert_decodes_as(for_decoding(model, CPU), model)


@pytest.mark.parametrize("method", [None, "lora", "ia3", "bitfit", "prefix", "ptuning"])
@pytest.mark.parametrize(("dtype", "has_bf16"), [("bfloat16", True), ("int8", True), ("int8", False)])
def test_small_weights_move_the_logits_a_little(dtype, has_bf16, method, monkeypatch):
    if has_bf16 and not cpu_has_bf16():
        pytest.skip("this CPU has no bf16")
    monkeypatch.setattr(products, "cpu_has_bf16", lambda: has_bf16)
    model = random_model(vocab_size=6400, qkv_bias=True, qk_norm=True)
    model = random_adapter(model, method).eval() if method else model
    exact = model(IDS).logits.detach()
    assert 1e-4 < (decoded(for_decoding(model, CPU, dtype)) - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("rows", [0, 1, 9, 48, 49, 70])
@pytest.mark.parametrize("inputs", [16, 40, 48, 64])
def test_int8_is_exact_for_weights_that_it_can_hold(rows, inputs):
    torch.manual_seed(0)
    weight, x = torch.randint(-1, 2, (10, inputs)).float(), torch.randint(-1, 2, (rows, inputs)).float()
    weight[:, 0], weight[3] = 127, 0
    precision = Precision(CPU, torch.float32, int8=True)
    assert torch.equal(precision.product(weight / 4, torch.ones(10))(x), x @ weight.T / 4 + 1)


def test_int8_is_refused_on_a_gpu():
    with pytest.raises(UserError, match="int8 is for a CPU"):
        Precision.choose("int8", torch.device("cuda:0"), 768)


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_adapters_on_one_base_share_its_weights_while_any_is_in_use(kind):
    def build(method):
        model = random_model(vocab_size=6400, **KINDS[kind])
        return random_adapter(model, method).eval() if method else model

    def held():
        return {key: id(value) for key, value in fused._in_use.items() if key[0][0] == kind}

    models = [build(method) for method in (None, "lora", "ia3", "prompt", "qlora")]
    copies = [for_decoding(models[0], CPU, base=kind)]
    of_the_base = held()
    copies += [for_decoding(model, CPU, base=kind) for model in models[1:4]]
    assert held() == of_the_base != {}
    copies.append(for_decoding(models[4], CPU, base=kind))  # its base has other values
    while copies:
        assert_decodes_as(copies.pop(0), models.pop(0))
    gc.collect()
    assert not held()


@pytest.mark.parametrize("vocabulary", [96, 1001, 6400])
def test_the_likeliest_tokens_logits_are_not_rounded(vocabulary):
    torch.manual_seed(0)
    weight, hidden = torch.randn(vocabulary, 64).bfloat16(), 2 * torch.randn(50, 64)
    best, ids = (hidden @ weight.float().T).topk(2)
    logits = Precision(CPU, torch.float32, int8=True).head(weight, weight)(hidden)
    torch.testing.assert_close(logits.gather(1, ids), best)


@pytest.mark.parametrize(
    ("kind", "forward"),
    [
        (MLP, lambda self, x: self.down_proj(self.gate_proj(x).relu() * self.up_proj(x))),
        (LoRAProjection, lambda self, x: self.base(x) + (x @ self.A.T).tanh() @ self.B.T),
    ],
)
def test_a_reader_who_changes_the_model_or_an_adapter_decodes_what_they_wrote(kind, forward, monkeypatch):
    monkeypatch.setattr(kind, "forward", forward)
    model = random_adapter(random_model(vocab_size=6400, qkv_bias=True), "lora").eval()
    assert_decodes_as(for_decoding(model, CPU), model)
