"""An update's gradient against a plain oracle. Under torchrun, this file is also the program of each rank."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.support import MOE, chat_rows, random_model, run, script, write_rows
from xihe.base.interrupts import StopRequest
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import load_data
from xihe.training.loop import train_step
from xihe.training.objective import next_token_loss
from xihe.training.optim import Optimizer
from xihe.training.options import TrainOptions
from xihe.training.parallel import Ranks, parallelize, process_group
from xihe.training.plan import Plan
from xihe.training.updates import DatasetUpdates

KINDS = {"dense": {}, "moe": MOE}
ALPHA = 0.5  # large, so that a wrongly weighted balance loss shows


def setting(path, kind):
    return random_model(vocab_size=6400, **KINDS[kind]), load_data([path], Tokenizer.load(), 128)


def gradients(path, kind, batch_size, accumulation):
    """What train_step hands the optimizer in the epoch's two updates: 8 samples, and the 1 left over. And the syncs."""
    model, data = setting(path, kind)
    split = {"batch_size": batch_size, "accumulation_steps": accumulation}
    options = TrainOptions(data_path=[], aux_loss_alpha=ALPHA, grad_clip=1e9, **split)
    source, syncs, found = DatasetUpdates(data, data, options), [], []
    objective = parallelize(model, next_token_loss, "ddp", source.plan.ranks)
    optimizer = Optimizer(model.named_parameters(), options, torch.device("cpu"), torch.float32)
    optimizer.step = lambda *_, **__: found.append([weight.grad.clone() for weight in model.parameters()])

    def counting_hook(state, bucket):
        syncs.append(bucket.is_last())
        return allreduce_hook(state, bucket)

    if source.plan.ranks.size > 1:
        objective.register_comm_hook(None, counting_hook)
    for update in source.updates(first_step=1):
        train_step(model, update, objective, optimizer, source.plan, StopRequest())
    return found, sum(syncs)


def expected_gradients(path, kind):
    model, data = setting(path, kind)
    plan, found = Plan(len(data), TrainOptions(data_path=[], batch_size=8), Ranks()), []
    for samples in (plan.samples_of(1), plan.samples_of(2)):
        losses, balances = [], []
        for tokens, is_target in (map(torch.from_numpy, data[index]) for index in samples):
            logits, balance = model(tokens[:-1])
            losses.append(F.cross_entropy(logits, tokens[1:], reduction="none")[is_target[1:]])
            balances.append(torch.zeros(1) if balance is None else balance)
        loss = torch.cat(losses).mean() + ALPHA * torch.cat(balances).mean()
        found.append(list(torch.autograd.grad(loss, list(model.parameters()))))
    return found


@pytest.fixture
def uneven(tmp_path):
    lengths = [1, 3, 20, 60, 2, 7, 33, 1, 11]
    return write_rows(tmp_path / "c.jsonl", chat_rows([(f"q{n}", ("9876543210" * 6)[:n]) for n in lengths]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("batch_size", "accumulation"), [(8, 1), (2, 4), (1, 8)])
def test_the_gradient_is_the_same_however_an_update_is_split(uneven, kind, batch_size, accumulation):
    found, _ = gradients(uneven, kind, batch_size, accumulation)
    torch.testing.assert_close(found, expected_gradients(uneven, kind), rtol=1e-4, atol=1e-5)


def test_two_ranks_give_that_gradient_with_one_sync_an_update_even_when_one_is_idle(uneven, tmp_path):
    run(script("tests/training/test_gradient.py", uneven, ranks=2))
    for kind in KINDS:
        for rank in range(2):
            found, syncs = torch.load(tmp_path / f"{kind}-{rank}.pt")
            torch.testing.assert_close(found, expected_gradients(uneven, kind), rtol=1e-4, atol=1e-5)
            assert syncs == 2


if __name__ == "__main__":
    with process_group(torch.device("cpu")):
        for name in KINDS:
            result = gradients(sys.argv[1], name, 2, 2)
            torch.save(result, Path(sys.argv[1]).with_name(f"{name}-{torch.distributed.get_rank()}.pt"))
