"""The chunked loss against autograd through the whole logits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import random_adapter, random_model
from xihe.base.devices import autocast
from xihe.data.batch import Batch
from xihe.store.weights import trained_weights
from xihe.training import objective

RNG = np.random.default_rng(0)
BATCH = Batch.pack([(RNG.integers(0, 96, size), RNG.random(size) < 0.7) for size in (9, 30, 14)])
WEIGHTS = torch.tensor(RNG.normal(size=len(BATCH.targets))).float()  # as in DPO, each token's differs


def plain_losses(model, batch):
    logits, balance = model(batch.input_ids, batch.lengths, logits_at=batch.target_at)
    return F.cross_entropy(logits.float(), batch.targets, reduction="none"), balance


def losses_and_gradient(function, model, dtype=torch.float32):
    with autocast(torch.device("cpu"), dtype):
        losses, _ = function(model, BATCH)
    gradients = torch.autograd.grad(losses @ WEIGHTS, list(trained_weights(model).values()))
    return losses, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("rows", [1, 7, 1000])
@pytest.mark.parametrize("method", [None, "lora", "prompt", "prefix"])
def test_losses_and_gradients_are_autograds_in_any_chunks(monkeypatch, rows, method):
    monkeypatch.setitem(objective._CHUNK, "cpu", rows * 6400)
    monkeypatch.setattr(objective, "_MIN_ROWS", 1)
    model = random_model(vocab_size=6400)
    model = (random_adapter(model, method) if method else model).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    found, expected = (losses_and_gradient(function, model) for function in (objective.token_losses, plain_losses))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_errs_no_more_than_autograd_does(dtype):
    model = random_model().train()
    _, exact = losses_and_gradient(plain_losses, model)
    ours, theirs = (losses_and_gradient(each, model, dtype)[1] for each in (objective.token_losses, plain_losses))
    assert 0 < (ours - exact).norm() < 1.3 * (theirs - exact).norm()


def test_a_sure_answer_keeps_its_gradient_in_bf16():
    hidden, weight = torch.tensor([[8.0, 0.0]]).bfloat16().requires_grad_(), torch.eye(2).bfloat16()
    objective._ChunkedCrossEntropy.apply(hidden, weight, torch.tensor([0]), True).backward()
    doubt = torch.tensor(-8.0).sigmoid().item()
    assert hidden.grad[0].tolist() == pytest.approx([-doubt, doubt], rel=0.01)
