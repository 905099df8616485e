import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.profiler import profile

from tests.support import MOE, random_adapter, random_model
from xihe.data.batch import Batch, in_batches
from xihe.model import (
    BlockPacking,
    CpuRMSNorm,
    Packing,
    PaddedPacking,
    XiheConfig,
    XiheForCausalLM,
    balance_loss,
    choose_packing,
    expert_by_expert,
    grouped_linear,
    linear,
    row_multiple,
    share_openings,
)
from xihe.store.weights import trained_weights
from xihe.training.objective import token_losses

CPU = torch.device("cpu")
both_kinds = pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def tokens(*shape, seed=1):
    return torch.randint(96, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (
            {"hidden_size": 768, "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 4},
            105_603_840,
        ),
        ({"use_moe": True}, 146_973_184),
    ],
)
def test_the_named_shapes_have_their_exact_size(shape, expected):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in XiheForCausalLM(XiheConfig(**shape)).parameters()) == expected


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"hidden_size": 100}, "num_attention_heads"),
        ({"hidden_size": 24}, "even size"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"use_moe": True, "num_experts_per_topk": 8}, "cannot exceed"),
        ({"use_moe": True, "intermediate_size": 10}, "multiples of 8"),
    ],
)
def test_an_impossible_shape_is_refused(shape, cause):
    with pytest.raises(ValueError, match=cause):
        XiheConfig(**shape)


def in_their_layout(tensors):
    """transformers keeps the experts' gate and up matrices fused."""
    theirs = {f"model.{name}": tensor for name, tensor in tensors.items()}
    for name in [name for name in theirs if name.endswith("experts.gate_proj.weight")]:
        stem = name.removesuffix("gate_proj.weight")
        theirs[f"{stem}gate_up_proj"] = torch.cat([theirs.pop(name), theirs.pop(f"{stem}up_proj.weight")], dim=1)
        theirs[f"{stem}down_proj"] = theirs.pop(f"{stem}down_proj.weight")
    return theirs


def oracle_for(model):
    ours = model.config
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps"]
    common = {name: getattr(ours, name) for name in [*names, "num_attention_heads", "num_key_value_heads"]}
    common |= {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": ours.rope_theta}}
    config = transformers.LlamaConfig(**common)
    if ours.use_moe:
        config = transformers.Qwen2MoeConfig(
            **common,
            num_experts=ours.num_routed_experts,
            num_experts_per_tok=ours.num_experts_per_topk,
            norm_topk_prob=ours.norm_topk_prob,
            moe_intermediate_size=ours.intermediate_size,
            shared_expert_intermediate_size=ours.intermediate_size * ours.num_shared_experts,
            qkv_bias=False,
        )
    oracle = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    weights = in_their_layout(model.state_dict())
    oracle.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, strict=True)
    return oracle


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 4, "rope_theta": 500.0},
        MOE,
        MOE | {"norm_topk_prob": False, "num_shared_experts": 2, "num_experts_per_topk": 3},
        MOE | {"num_experts_per_topk": 1},
    ],
)
@pytest.mark.parametrize("length", [20, 200, 1030], ids=["short", "several blocks", "long"])
def test_logits_and_gradients_equal_transformers(shape, length):
    model, ids = random_model(**shape), tokens(3 if length < 1000 else 1, length)
    oracle = oracle_for(model)
    expected, logits = oracle(ids, labels=ids), model(ids).logits
    close(logits, expected.logits)
    expected.loss.backward()
    F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    gradients = in_their_layout({name: weight.grad for name, weight in model.named_parameters()})
    assert all(gradient.any() for gradient in gradients.values())
    close(gradients, {name: weight.grad for name, weight in oracle.named_parameters()})


@both_kinds
def test_packed_samples_do_not_see_each_other(kind):
    model, b = random_model(**kind), tokens(9)
    alone = model(b, [9]).logits
    for a in (tokens(5, seed=2), tokens(5, seed=3), tokens(9, seed=4)):
        close(model(torch.cat([a, b]), [len(a), 9]).logits[len(a) :], alone)


@both_kinds
@pytest.mark.parametrize("pieces", [[16], [7, 9], [1] * 16])
def test_the_cache_is_right_for_any_number_of_new_tokens(kind, pieces):
    model, ids = random_model(**kind), tokens(16)
    cache = model.new_cache(1, 16)
    with torch.no_grad():
        close(torch.cat([model(piece, cache=cache).logits for piece in ids.split(pieces)]), model(ids).logits)
        with pytest.raises(ValueError, match="do not fit"):
            model(ids[:1], cache=cache)


@both_kinds
@torch.no_grad()
def test_rows_of_a_cache_fill_at_their_own_pace(kind):
    model, rows = random_model(**kind), tokens(2, 14)
    expected, cache, done = model(rows).logits, model.new_cache(2, 14), [0, 0]
    for lengths in ([3, 11], [1, 1], [6, 0], [0, 2], [4, 0]):
        spans = [(row, slice(done[row], done[row] + lengths[row])) for row in range(2)]
        logits = model(torch.cat([rows[span] for span in spans]), lengths, cache=cache).logits
        close(logits, torch.cat([expected[span] for span in spans]))
        done = [span.stop for _, span in spans]


@torch.no_grad()
def test_a_prefix_of_real_keys_and_values_acts_as_the_tokens_that_made_them():
    model, head, tail = random_model(), tokens(5), tokens(7, seed=2)
    cache = model.new_cache(1, 5)
    model(head, cache=cache)
    prefix = torch.stack([cache.keys[:, 0], cache.values[:, 0]], dim=1)
    expected = model(torch.cat([head, tail])).logits[5:]
    model.prefix = prefix
    close(model(torch.cat([tail[:2], tail]), [2, 7]).logits[2:], expected)
    cache = model.new_cache(1, 7)
    close(torch.cat([model(part, cache=cache).logits for part in tail.split(4)]), expected)


def test_logits_can_be_selected():
    model, ids, wanted = random_model(), tokens(10), torch.tensor([2, 9])
    close(model(ids, [4, 6], logits_at=wanted).logits, model(ids, [4, 6]).logits[wanted])


@both_kinds
def test_gradient_checkpointing_changes_no_gradient_even_with_dropout(kind):
    gradients = []
    for recompute in (False, True):
        model = random_model(dropout=0.2, **kind).train()
        model.gradient_checkpointing = recompute
        model(tokens(12), [5, 7]).logits.square().mean().backward()
        gradients.append([weight.grad for weight in model.parameters()])
    close(*gradients)


def test_an_expert_without_tokens_gets_a_zero_gradient():
    model = random_model(**MOE | {"num_routed_experts": 8})
    model(tokens(1)).logits.sum().backward()
    gradient = model.layers[0].mlp.experts.up_proj.weight.grad
    assert gradient.isfinite().all()
    assert gradient.flatten(1).any(dim=1).sum() == 2


def test_moe_dispatch_reads_no_value_on_the_host():
    """Fake tensors have no values, so a mask, .item() or .tolist() would fail."""
    moe, packing = random_model(**MOE).layers[0].mlp.bfloat16(), Packing([2, 4], torch.device("cpu"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        output, _ = moe(torch.empty(6, 32, dtype=torch.bfloat16), packing)
    assert output.shape == (6, 32)


def test_a_top_1_router_learns_from_the_task_alone():
    model = random_model(**MOE, num_experts_per_topk=1, norm_topk_prob=True)
    model(tokens(12)).logits.square().mean().backward()
    assert model.layers[0].mlp.gate.weight.grad.abs().max() > 1e-4


def test_the_balance_loss_equals_a_value_worked_by_hand():
    probs = torch.tensor([[0.9, 0.1], [0.7, 0.3], [0.4, 0.6], [0.6, 0.4]])
    losses = balance_loss(probs, probs.argmax(dim=1, keepdim=True), Packing([2, 2], probs.device))
    close(losses, torch.tensor([2 * (1.0 * 0.8), 2 * (0.5 * 0.5 + 0.5 * 0.5)]))


def test_the_balance_loss_evens_out_a_skewed_router():
    moe, x = random_model(**MOE, num_experts_per_topk=1).layers[0].mlp, torch.randn(200, 32) + 1
    moe.gate.weight.data[0] += 0.5

    def busiest_share():
        return moe.gate(x).argmax(dim=1).bincount().max() / len(x)

    assert busiest_share() > 0.9
    optimizer = torch.optim.Adam(moe.gate.parameters(), lr=0.02)
    for _ in range(100):
        optimizer.zero_grad()
        moe(x, Packing([200], x.device))[1].sum().backward()
        optimizer.step()
    assert busiest_share() < 0.4


@pytest.mark.parametrize("lengths", [[1], [127, 127], [128, 128], [3, 300, 0, 41, 1], [500, 7, 390], [*range(9, 41)]])
@pytest.mark.parametrize(("heads", "kv_heads", "prefix"), [(6, 2, 0), (2, 2, 0), (3, 1, 5)])
def test_attention_in_blocks_is_torchs_causal_attention(lengths, heads, kv_heads, prefix):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), count, 8, requires_grad=True) for count in (heads, kv_heads, kv_heads)]
    inputs.append(torch.randn(2, kv_heads, prefix, 8, requires_grad=True) if prefix else None)
    found = BlockPacking(lengths, CPU).attend(0, *inputs)
    expected = Packing([length for length in lengths if length], CPU).attend(0, *inputs)
    grad_output, inputs = torch.randn_like(expected), inputs[: 3 + bool(prefix)]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, grad_output) for output in (found, expected)))


@pytest.mark.parametrize("shape", [(5, 12), (3, 4, 8)])
def test_the_cpus_norm_has_the_gradient_of_finite_differences(shape):
    torch.manual_seed(0)
    x, weight = (torch.randn(size, dtype=torch.float64).add(0.5).requires_grad_() for size in (shape, shape[-1]))
    assert torch.autograd.gradcheck(CpuRMSNorm.apply, (x, weight, 0.1))
    assert torch.autograd.gradcheck(CpuRMSNorm.apply, (x, weight.detach(), 0.1))


@pytest.mark.parametrize("rows", [1, 5, 32])
@pytest.mark.parametrize("outputs", [1, 7, 24, 64])
def test_the_matmul_for_decoding_is_the_plain_one(rows, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 12), torch.randn(outputs, 12)
    torch.testing.assert_close(linear(x, weight, training=False), x @ weight.T)


@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_padding_to_a_multiple_changes_no_output_and_no_gradient(monkeypatch, kind):
    model, lengths = random_model(**kind).train(), [5, 140, 33]

    def results():
        logits, balance = model(torch.arange(sum(lengths)) % 96, lengths)
        loss = logits.square().mean() + (0 if balance is None else balance.sum())
        return logits, balance, torch.autograd.grad(loss, list(model.parameters()))

    expected = results()
    monkeypatch.setattr("xihe.model.row_multiple", lambda *_: 128)  # in fp32, where it is exact
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", [None, "lora", "prompt", "prefix"])
@pytest.mark.parametrize("lengths", [[16, 21, 15, 21], [30, 90]])
def test_a_shared_opening_is_computed_once_with_the_same_logits_and_gradients(monkeypatch, method, lengths):
    model = random_model(vocab_size=6400, qkv_bias=True)
    model = (random_adapter(model, method) if method else model).train()
    ids = torch.cat([torch.cat([tokens(14), tokens(length - 14, seed=seed)]) for seed, length in enumerate(lengths, 2)])
    rows = []
    model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))

    def compute():
        logits = model(ids, lengths, logits_at=torch.arange(len(ids))).logits
        return logits, torch.autograd.grad(logits.sin().mean(), list(trained_weights(model).values()))

    once = compute()
    monkeypatch.setattr("xihe.model.choose_packing", lambda *_: Packing)
    close(once, compute())
    assert rows[1] - rows[0] == (14 + 16 * (method == "prompt")) * (len(lengths) - 1)


@given(st.lists(st.lists(st.sampled_from([[1], [2], [3] * 30]), min_size=1, max_size=8), min_size=1, max_size=7))
def test_samples_that_begin_alike_get_the_logits_that_each_has_alone(pieces):
    model, samples = random_model(), [[token for piece in sample for token in piece] for sample in pieces]
    ids, lengths = torch.tensor([token for sample in samples for token in sample]), list(map(len, samples))
    with torch.no_grad():
        together = model(ids, lengths, logits_at=torch.arange(len(ids))).logits
        close(together, torch.cat([model(torch.tensor(sample)).logits for sample in samples]))
    openings = {tuple(sample[: end + 1]) for sample in samples for end in range(len(sample))}
    assert len(share_openings(ids.tolist(), lengths)[0]) == len(openings)


@pytest.mark.parametrize(
    ("device", "flash", "longest", "expected"),
    [
        ("cpu", False, 1024, "BlockPacking"),
        ("cpu", False, 1025, "Packing"),
        ("cuda", True, 30, "FlashPacking"),
        ("cuda", False, 4096, "PaddedPacking"),
        ("mps", False, 30, "PaddedPacking"),
    ],
)
def test_each_device_has_its_attention(device, flash, longest, expected):
    assert choose_packing(device, flash, longest).__name__ == expected


@pytest.mark.parametrize(
    ("device", "dtype", "expected"),
    [
        ("cpu", torch.float32, 1),
        ("cpu", torch.bfloat16, 16),
        ("cuda", torch.bfloat16, 1),
        ("mps", torch.float32, 128),
        ("mps", torch.bfloat16, 128),
    ],
)
def test_each_device_rounds_its_shapes_as_it_needs(device, dtype, expected):
    assert row_multiple(device, dtype) == expected


def test_a_macs_path_gives_the_same_losses_and_gradients_from_a_few_shapes(monkeypatch):
    model, rng = random_model().train(), np.random.default_rng(0)
    samples = [(rng.integers(96, size=size), np.arange(size) > size // 2) for size in rng.integers(9, 60, size=320)]
    batches = [Batch.pack(eight) for eight in in_batches(samples, 8)]

    def results():
        with profile(record_shapes=True) as profiler:
            losses = [token_losses(model, batch)[0] for batch in batches]
            gradients = torch.autograd.grad(torch.cat(losses).mean(), list(model.parameters()))
        heavy = [
            event for event in profiler.events() if event.name in ("aten::mm", "aten::scaled_dot_product_attention")
        ]
        return (losses, gradients), len({str(event.input_shapes) for event in heavy})

    monkeypatch.setattr("xihe.model.choose_packing", lambda *_: PaddedPacking)
    expected, many = results()
    for module in ("xihe.model", "xihe.training.objective"):
        monkeypatch.setattr(f"{module}.row_multiple", lambda *_: row_multiple("mps"))
    found, few = results()
    close(found, expected)
    assert few < 40 and many > 300


def test_a_cpu_makes_no_more_operations_for_more_samples_and_lengths():
    model, counts = random_model().train(), []
    for lengths in ([40, 40, 40, 9], [*range(9, 41)] * 3):
        ids = tokens(sum(lengths))
        with profile() as profiler:
            torch.autograd.grad(model(ids, lengths, logits_at=torch.arange(9)).logits.sum(), model.parameters())
        counts.append(sum(event.name in ("aten::mm", "aten::bmm", "aten::softmax") for event in profiler.events()))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
@pytest.mark.parametrize("method", [None, "prompt", "prefix"])
def test_a_gpus_padded_attention_gives_the_same_logits_and_gradients(monkeypatch, kind, method):
    model = random_model(vocab_size=6400, **kind)
    model, lengths = random_adapter(model, method) if method else model, [5, 70, 1, 70, 23]
    tokens, results = torch.randint(6400, (sum(lengths),)), []
    for packing in (Packing, PaddedPacking):
        monkeypatch.setattr("xihe.model.choose_packing", lambda *_, packing=packing: packing)
        logits = model(tokens, lengths).logits
        results.append([logits, *torch.autograd.grad(logits.square().mean(), list(trained_weights(model).values()))])
    torch.testing.assert_close(*results)


def test_padded_attention_makes_as_many_operations_for_any_number_of_lengths(monkeypatch):
    monkeypatch.setattr("xihe.model.choose_packing", lambda *_: PaddedPacking)
    model, counts = random_model().train(), []
    for lengths in ([40, 9], range(9, 41)):
        with profile() as profiler:
            torch.autograd.grad(model(torch.zeros(sum(lengths)).long(), list(lengths)).logits.sum(), model.parameters())
        counts.append(sum(not event.cpu_parent for event in profiler.events()))
    assert counts[0] == counts[1] > 0


def test_experts_one_by_one_equal_the_grouped_kernel():
    x, weight = torch.randn(9, 8, requires_grad=True), torch.randn(4, 16, 8, requires_grad=True)
    ends = torch.tensor([2, 2, 9, 9], dtype=torch.int32)  # two experts are idle
    outputs = [function(x, weight, ends) for function in (expert_by_expert, grouped_linear)]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), (x, weight))] for y in outputs))
