"""What holds for every method, on Dense and MoE."""

import copy

import pytest
import torch

from tests.support import MOE, random_adapter, random_model
from xihe.adapters import METHODS
from xihe.adapters.lora import LoRA
from xihe.adapters.projections import plain_weights
from xihe.base.errors import UserError
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding
from xihe.model import XiheForCausalLM
from xihe.store.weights import trained_weights

every_method = pytest.mark.parametrize("method", METHODS)
dense_and_moe = pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
IDS, LENGTHS = torch.arange(100, 119) * 7, [3, 11, 5]


def base(kind):
    return random_model(vocab_size=6400, **kind)


def gradients(model):
    model.train()
    loss = model(IDS, LENGTHS).logits.float().logsumexp(-1).sum()
    weights = trained_weights(model)
    return loss, dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


@dense_and_moe
@pytest.mark.parametrize("method", ["lora", "bitfit", "ia3"])
def test_a_new_adapter_changes_nothing(method, kind, tokenizer):
    adapted = METHODS[method]().apply(base(kind), tokenizer)
    assert torch.equal(adapted(IDS, LENGTHS).logits, base(kind)(IDS, LENGTHS).logits)


@dense_and_moe
@pytest.mark.parametrize("method", ["prompt", "ptuning", "prefix"])
def test_new_virtual_tokens_act_as_the_real_ones_that_they_start_from(method, kind, tokenizer):
    adapter = METHODS[method](num_virtual_tokens=6)
    typed = base(kind)(torch.cat([adapter.first_tokens(tokenizer), IDS])).logits[6:]
    torch.testing.assert_close(adapter.apply(base(kind), tokenizer)(IDS, [len(IDS)]).logits, typed, atol=1e-4, rtol=0)


@dense_and_moe
@every_method
def test_packed_samples_get_the_logits_that_they_get_alone(method, kind):
    model = random_adapter(base(kind), method)
    alone = torch.cat([model(ids, [len(ids)]).logits for ids in IDS.split(LENGTHS)])
    picked = torch.tensor([0, 2, 3, 13, 18])
    torch.testing.assert_close(model(IDS, LENGTHS).logits, alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(IDS, LENGTHS, logits_at=picked).logits, alone[picked], atol=1e-4, rtol=0)


@dense_and_moe
@every_method
def test_generation_is_the_same_with_and_without_the_cache_and_differs_from_the_base(method, kind):
    model, greedy = random_adapter(base(kind), method), Decoding(decode_strategy="greedy", max_new_tokens=8)
    prompts = [ids.tolist() for ids in IDS.split(LENGTHS)]
    replies = generate(model, prompts, greedy, [])
    for reply in replies:
        ids = torch.tensor(reply.prompt + reply.tokens[:-1])
        assert model(ids, [len(ids)]).logits[-8:].argmax(-1).tolist() == reply.tokens
    assert replies != generate(base(kind), prompts, greedy, [])


@every_method
def test_a_row_that_joins_a_cache_late_gets_the_same_logits(method):
    model = random_adapter(base({}), method)
    cache = model.new_cache(2, 11)
    first = model(IDS[:7], [7, 0], cache=cache).logits
    rest = model(IDS[7:14], [4, 3], cache=cache).logits
    torch.testing.assert_close(torch.cat([first, rest]), model(IDS[:14], [11, 3]).logits, atol=1e-4, rtol=0)


@dense_and_moe
@every_method
def test_gradient_checkpointing_gives_the_same_loss_and_every_weight_a_gradient(method, kind):
    model = random_adapter(base(kind), method)
    plain = gradients(model)
    calls = []
    next(part for part in model.modules() if type(part).__name__ == "Block").register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    model.gradient_checkpointing = True
    torch.testing.assert_close(gradients(model), plain)
    assert len(calls) == 2
    assert all(gradient.any() for gradient in plain[1].values())


@dense_and_moe
@every_method
def test_half_precision_gives_nearly_the_same_gradient(method, kind):
    model = random_adapter(base(kind | {"num_experts_per_topk": 4}), method)  # all experts: no choice can flip
    exact = torch.cat([gradient.flatten() for gradient in gradients(model)[1].values()])
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(IDS, LENGTHS).logits.float().logsumexp(-1).sum()
    rounded = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(trained_weights(model).values()))])
    assert torch.cosine_similarity(exact, rounded, dim=0) > 0.95 and not torch.equal(exact, rounded)


@dense_and_moe
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("lora", {"lora_rank": 3, "lora_alpha": 5.0}),
        ("lora", {"target_modules": "k_proj, down_proj"}),
        ("qlora", {"lora_rank": 5, "lora_alpha": 2.0}),
        ("qlora", {"target_modules": "v_proj"}),
        ("ia3", {}),
    ],
)
def test_merged_equals_unmerged_however_often_it_is_merged(method, settings, kind):
    model = random_adapter(base(kind), method, **settings)
    first, second = (copy.deepcopy(plain_weights(model, merge=True)) for _ in range(2))
    merged = XiheForCausalLM.from_state_dict(model.config, second)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(merged(IDS, LENGTHS).logits, model(IDS, LENGTHS).logits, atol=2e-4, rtol=0)


def test_lora_reaches_every_projection_and_no_router(tokenizer):
    projections = {name for name in base(MOE).state_dict() if name.endswith("_proj.weight")}
    trained = trained_weights(LoRA().apply(base(MOE), tokenizer))
    assert trained.keys() == {name.replace("weight", matrix) for name in projections for matrix in "AB"}
    assert trained["layers.0.self_attn.k_proj.B"].shape == (16, 8)
    assert trained["layers.1.mlp.experts.down_proj.A"].shape == (4, 8, 16)


def test_lora_dropout_acts_in_training_only():
    model = random_adapter(base({}), "lora", lora_dropout=0.5)
    assert torch.equal(model(IDS).logits, model(IDS).logits)
    assert not torch.equal(model.train()(IDS).logits, model(IDS).logits)


def test_each_expert_gets_its_own_bias():
    layer = random_adapter(base(MOE), "bitfit").layers[0].mlp.experts.up_proj
    experts, ends = [0, 0, 2, 3, 3], torch.tensor([2, 2, 3, 5], dtype=torch.int32)
    torch.testing.assert_close(layer(torch.zeros(5, 32), ends), layer.bias[experts])


@pytest.mark.parametrize(("targets", "message"), [("q_proj,query", "no projection query"), (",", "is empty")])
def test_a_wrong_target_is_named(targets, message):
    with pytest.raises(UserError, match=message):
        LoRA(target_modules=targets)
