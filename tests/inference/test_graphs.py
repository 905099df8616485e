"""On the CPU, with a traced graph in the place of CUDA's. It too keeps every Python value as it was when recorded."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support import random_adapter, random_model
from xihe.inference import graphs, products
from xihe.inference.batch import Reply, Row, RunningBatch
from xihe.inference.fused import for_decoding
from xihe.inference.generate import as_they_finish
from xihe.inference.sampling import Decoding, Sampler


def replies(model):
    sizes = [(1, 9), (30, 3), (5, 80), (1, 6), (12, 2), (7, 12), (2, 5)]
    rows = [
        Row(Reply(list(range(at, at + length))), Sampler(Decoding(seed=at, max_new_tokens=new)))
        for at, (length, new) in enumerate(sizes)
    ]
    return [row.reply for row in as_they_finish(RunningBatch(model, []), rows, 4)]


@pytest.fixture
def use_graphs(monkeypatch):
    def use(record):
        monkeypatch.setattr(graphs.StepGraphs, "device_type", "cpu")
        monkeypatch.setattr(graphs, "record", record)

    monkeypatch.setattr(products, "has_onednn", lambda: False)
    monkeypatch.setattr(graphs.StepGraphs, "has_failed", False)
    return use


@pytest.mark.parametrize("method", [None, "lora", "prompt", "prefix"])
def test_replayed_steps_give_the_plain_steps_tokens(method, use_graphs):
    model = random_model(vocab_size=6400, num_hidden_layers=1)
    model = for_decoding(random_adapter(model, method) if method else model, torch.device("cpu"))
    expected, recorded, replayed = replies(model), [], []

    def record(step):
        recorded.append(graph := make_fx(step)())  # which refuses to read a tensor's value, as CUDA's does
        return lambda: replayed.append(graph) or graph()

    use_graphs(record)
    assert replies(model) == expected
    assert len(recorded) <= 4 and len(replayed) > 70


def test_a_step_that_cannot_be_recorded_runs_plainly(use_graphs, capsys):
    def record(step):
        step()
        raise RuntimeError("operation not permitted when stream is capturing")

    expected = replies(model := random_model())
    use_graphs(record)
    assert replies(model) == expected
    assert capsys.readouterr().err.count("without CUDA graphs") == 1
