import math

import numpy as np
import pytest
import torch

from tests.support import MOE, random_model
from xihe.base.interrupts import StopRequest
from xihe.data.batch import Batch
from xihe.training.loop import train_step
from xihe.training.objective import next_token_loss
from xihe.training.optim import MUON_SCALE, Muon, Optimizer, orthogonalize
from xihe.training.options import TrainOptions
from xihe.training.parallel import Ranks
from xihe.training.plan import Plan
from xihe.training.updates import Update


def optimizer_for(model, dtype=torch.float32, **settings):
    return Optimizer(model.named_parameters(), TrainOptions(data_path=[], **settings), torch.device("cpu"), dtype)


def step(model, optimizer):
    """One real update at a learning rate of 1e-2. A loss scaler is used as in fp16, but the arithmetic stays fp32."""
    batch, optimizer.dtype = Batch.pack([(np.arange(13), np.ones(13, bool))]), torch.float32
    optimizer.optimizers[-1].dtype = torch.float32  # Muon's
    plan = Plan(1, TrainOptions(data_path=[], learning_rate=1e-2), Ranks())
    train_step(model, Update(1, [batch], 1, 1, 12), next_token_loss, optimizer, plan, StopRequest())


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalizing_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrices = (
        torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e-6, 1, 1e3])[:, None, None]
    )
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    core = u.mT @ orthogonalize(matrices) @ vh.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.65 and values.max() < 1.25
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_moves_each_stacked_expert_as_torchs_muon_moves_one_matrix(shape):
    torch.manual_seed(0)
    stacked, singles = (
        torch.nn.Parameter(torch.zeros(3, *shape)),
        [torch.nn.Parameter(torch.zeros(shape)) for _ in "abc"],
    )
    ours = Muon([stacked], lr=0.01, weight_decay=0.0)
    theirs = torch.optim.Muon(singles, lr=0.01 * MUON_SCALE, weight_decay=0.0, momentum=ours.defaults["momentum"])
    for _ in range(4):
        stacked.grad = torch.randn(3, *shape) * torch.tensor([1.0, 100.0, 0.0])[:, None, None]  # the last is idle
        for single, gradient in zip(singles, stacked.grad, strict=True):
            single.grad = gradient.clone()
        ours.step()
        theirs.step()
    assert (stacked - torch.stack(singles)).norm() < 0.05 * stacked.norm()  # theirs rounds to bf16
    assert not stacked[2].any()


def test_in_fp16_muon_iterates_in_fp16_and_errs_less_than_in_bf16():
    assert optimizer_for(random_model(), torch.float16).optimizers[-1].dtype == torch.float16
    torch.manual_seed(0)
    gradient = 1e-6 * torch.randn(1, 96, 256) * torch.logspace(0, -2, 96)[:, None]  # small, and of unequal rows
    exact = orthogonalize(gradient)
    fp16, bf16 = ((orthogonalize(gradient, dtype) - exact).norm() for dtype in (torch.float16, torch.bfloat16))
    assert 0 < fp16 < min(bf16, 0.02 * exact.norm())


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    model = random_model(**MOE, num_hidden_layers=1)
    adamw, muon = (
        {
            name.split(".")[-2]
            for name, w in model.named_parameters()
            for g in part.param_groups
            for p in g["params"]
            if p is w
        }
        for part in optimizer_for(model).optimizers
    )
    assert muon == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert adamw == {
        "embed_tokens",
        "gate",
        "shared_expert_gate",
        "norm",
        "input_layernorm",
        "post_attention_layernorm",
    }


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_decay_takes_the_same_share_of_embeddings_an_untied_head_and_hidden_matrices(optimizer):
    model, before = (random_model(tie_word_embeddings=False) for _ in "ab")
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer_for(model, optimizer=optimizer, weight_decay=3, embedding_decay=3).step(0.01)
    expected = {name: weight * (0.97 if weight.ndim == 2 else 1) for name, weight in before.state_dict().items()}
    torch.testing.assert_close(model.state_dict(), expected)


def test_a_scaled_gradient_is_unscaled_before_it_is_clipped():
    results = []
    for dtype in (torch.float32, torch.float16):  # the same arithmetic, with and without the scaler
        model = random_model()
        optimizer = optimizer_for(model, dtype, grad_clip=0.01)
        step(model, optimizer)
        results.append((optimizer.optimizers[0].state[model.norm.weight]["exp_avg"], model.state_dict()))
    assert optimizer.scaler.get_scale() > 1000
    averages = [state.get("exp_avg", state.get("average")) for o in optimizer.optimizers for state in o.state.values()]
    assert torch.nn.utils.get_total_norm(averages).item() == pytest.approx(0.1 * 0.01, rel=1e-3)  # it was clipped
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-9)


def test_an_overflow_in_one_part_skips_both_and_lowers_the_scale():
    model = random_model()
    optimizer = optimizer_for(model, torch.float16)
    scale = optimizer.scaler.get_scale()
    model.norm.weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(0), math.inf))
    step(model, optimizer)
    assert optimizer.overflow_is_expected()
    assert optimizer.scaler.get_scale() == scale / 2
    torch.testing.assert_close(model.state_dict(), random_model().state_dict(), rtol=0, atol=0)
