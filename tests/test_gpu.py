"""A GPU against the CPU. `make gpu-check` runs these, so they import neither datasets nor trl."""

import copy
import shutil
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import dpo
import pretrain
from tests.support import (
    MOE,
    TINY,
    as_flags,
    assert_same_weights,
    column,
    interrupted,
    random_adapter,
    random_model,
    record,
    run,
    script,
    train,
    train_adapter,
    write_rows,
)
from xihe.adapters import METHODS
from xihe.base.devices import autocast, choose_device, choose_dtype
from xihe.base.interrupts import StopRequest
from xihe.data.batch import Batch
from xihe.inference.batch import Reply, Row, RunningBatch
from xihe.inference.fused import for_decoding
from xihe.inference.generate import generate, stream_tokens
from xihe.inference.graphs import StepGraphs
from xihe.inference.sampling import Decoding, Sampler
from xihe.model import has_grouped_kernel
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_role
from xihe.store.weights import trained_weights
from xihe.training.loop import train_step
from xihe.training.objective import next_token_loss
from xihe.training.optim import Optimizer
from xihe.training.parallel import ALONE
from xihe.training.plan import Plan
from xihe.training.updates import Update

GPU = choose_device("auto")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU.type == "cpu", reason="no GPU")]
cuda_only = pytest.mark.skipif(GPU.type != "cuda", reason="about CUDA's kernels")
kinds = pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
# At 1e-2 Muon is chaotic on so little data: rounding alone moves the loss by a fifth, on a CPU too.
LEARNING = {"learning_rate": 2e-3, "epochs": 2, "val_ratio": 0.2}


def assert_follows(found, expected):
    assert record(found)["device"].startswith(GPU.type)
    for name in ("loss", "val_loss"):
        assert column(found, name) == pytest.approx(column(expected, name), rel=0.05, abs=0.02)


def unequal_batch(samples):
    rng = np.random.default_rng(0)
    return Batch.pack([(rng.integers(0, 96, n), np.ones(n, bool)) for n in rng.integers(2, 150, samples)])


def gradient(model, batch, device, dtype):
    model = copy.deepcopy(model).to(device).train()
    with autocast(device, dtype):
        loss = next_token_loss(model, batch.to(device))
    grads = torch.autograd.grad(loss.total, list(trained_weights(model).values()))
    return torch.cat([grad.flatten() for grad in grads]).cpu()


@pytest.fixture(params=[True, False], ids=["flash", "no-flash"])
def kernels(request):
    """Never the math kernel, which holds all L x L scores. Without flash, this is the path of a T4 or of Windows."""
    return partial(sdpa_kernel, [SDPBackend.EFFICIENT_ATTENTION, *[SDPBackend.FLASH_ATTENTION] * request.param])


@cuda_only
@kinds
@pytest.mark.parametrize("method", [None, *METHODS])
def test_gradients_on_unequal_samples_are_the_cpus(kernels, kind, method):
    """In half precision, the error is held to that of bf16 on the CPU."""
    model, batch, cpu = random_model(vocab_size=6400, **kind), unequal_batch(9), torch.device("cpu")
    model = random_adapter(model, method) if method else model
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    exact = gradient(model, batch, cpu, torch.float32)

    def error(device, dtype):
        return (gradient(model, batch, device, dtype) - exact).norm() / exact.norm()

    rounding = error(cpu, torch.bfloat16)
    with kernels():
        assert error(GPU, torch.float32) < 1e-4
        assert error(GPU, torch.float16) < rounding  # it has three more bits
        assert error(GPU, choose_dtype("auto", GPU)) < 3 * rounding


def counted_update(model, samples, dtype):
    """The operations of one update after the first, and how often the host waits in it."""
    options = pretrain.Options(data_path=["unread"])
    optimizer, batch = Optimizer(model.named_parameters(), options, GPU, dtype), unequal_batch(samples)
    update = Update(1, [batch, batch], 2, 2 * samples, 2 * len(batch.targets))
    step = partial(train_step, model, update, next_token_loss, optimizer, Plan(1, options, ALONE), StopRequest())
    step()
    with warnings.catch_warnings(record=True) as caught, profile(activities=[ProfilerActivity.CPU]) as profiler:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step()
        torch.cuda.set_sync_debug_mode("default")
    operations = sum(event.name.startswith("aten::") for event in profiler.events())
    return operations, sum("called a synchronizing" in str(warning.message) for warning in caught)


@cuda_only
@kinds
@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_an_update_waits_once_and_its_operations_do_not_grow_with_the_samples(kernels, kind, dtype):
    model, precision = random_model(**kind).to(GPU).train(), choose_dtype(dtype, GPU)
    with kernels():
        (few, waits), (many, _) = (counted_update(model, samples, precision) for samples in (4, 32))
    with autocast(GPU, precision):
        for_experts = 2 * len(model.layers) * (bool(kind) and not has_grouped_kernel(model.norm.weight))
    assert many < 1.05 * few and waits == 1 + for_experts  # torch has another kernel for a few rows here and there


@kinds
@pytest.mark.parametrize("dtype", ["auto", "float32", "float16"])
def test_each_precision_follows_the_cpu(tmp_path, documents, dtype, kind):
    expected = train(tmp_path / "a", documents, **LEARNING, **kind)
    assert column(expected, "loss")[-1] < 0.6 * column(expected, "loss")[0]
    found = train(tmp_path / "b", documents, device=str(GPU), dtype=dtype, **LEARNING, **kind)
    assert_follows(found, expected)
    assert record(found)["precision"] in (["bfloat16", "float16"] if dtype == "auto" else [dtype])


@kinds
@pytest.mark.skipif(GPU.type == "mps", reason="only CUDA and CPUs are compiled for")
def test_a_compiled_run_follows_the_cpu(tmp_path, documents, kind):
    found = train(tmp_path / "a", documents, device=str(GPU), compile="on", **LEARNING, **kind)
    assert record(found)["compiled"]
    assert_follows(found, train(tmp_path / "b", documents, **LEARNING, **kind))


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_an_interrupted_run_resumes(tmp_path, documents, dtype):
    settings = {"device": str(GPU), "dtype": dtype, "dropout": 0.1}
    with interrupted(4):
        train(tmp_path / "a", documents, **settings)
    resumed = train(tmp_path / "a", documents, **settings)
    assert record(resumed)["resumed_at"] == [4]
    assert_same_weights(resumed, train(tmp_path / "b", documents, **settings), tolerance=3e-3)  # sums vary in order


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("parallel", "dtype"), [("ddp", "auto"), ("fsdp", "auto"), ("fsdp", "float16")])
def test_two_gpus_follow_the_cpu(tmp_path, documents, parallel, dtype):
    settings = TINY | MOE | LEARNING | {"model_name": "Tiny", "max_seq_len": 32, "log_interval": 1, "save_interval": 4}
    flags = settings | {"save_dir": tmp_path / "a", "batch_size": 1, "parallel": parallel, "dtype": dtype}
    run(script("pretrain.py", documents, *as_flags(flags), ranks=2))
    assert_follows(Checkpoint(tmp_path / "a", "Tiny", "Base"), train(tmp_path / "b", documents, **settings))


def test_qlora_follows_the_cpu(tmp_path, tuned, chats):
    found, expected = (
        train_adapter(shutil.copytree(tuned.save_dir, tmp_path / name), chats, "qlora", init_from="Base", **settings)
        for name, settings in (("a", LEARNING | {"device": str(GPU)}), ("b", LEARNING))
    )
    assert_follows(found, expected)


def test_dpo_starts_level_with_its_reference_and_moves(tmp_path, tuned):
    folder = shutil.copytree(tuned.save_dir, tmp_path / "out")
    pairs = write_rows(tmp_path / "p.jsonl", [{"prompt": f"{n}?", "chosen": "好", "rejected": "no"} for n in range(8)])
    settings = {"device": str(GPU), "epochs": 4, "learning_rate": 1e-3, "log_interval": 1}
    dpo.main(dpo.Options(save_dir=folder, data_path=[pairs], **settings))
    margins = column(find_role(folder, None, "DPO"), "margin")
    assert margins[0] == pytest.approx(0, abs=1e-3) and margins[-1] > 0.1


@kinds
def test_decoding_gives_the_cpus_tokens(kind):
    model = random_model(**kind)
    prompts, greedy = [[5, 6, 7], list(range(20, 31))], Decoding(decode_strategy="greedy", max_new_tokens=12)
    expected = generate(model, prompts, greedy, ())
    assert generate(model.to(GPU), prompts, greedy, ()) == expected


@pytest.mark.parametrize("method", [None, *METHODS])
@kinds
def test_the_fused_copy_samples_the_cpus_tokens_and_replays_its_steps(kind, method):
    model = random_model(vocab_size=6400, **kind)
    model = random_adapter(model, method).eval() if method else model
    prompts = [[5, 6, 7], list(range(20, 31)), list(range(20, 90))]
    decoding = Decoding(max_new_tokens=12, seed=1, top_k=50, repetition_penalty=1.2)
    exact, half = (for_decoding(model, GPU, dtype) for dtype in ("float32", "auto"))
    assert generate(exact, prompts, decoding, ()) == generate(model, prompts, decoding, ())

    row = Row(Reply(prompts[1]), Sampler(decoding), top_logprobs=0)
    list(stream_tokens(RunningBatch(half, ()), row))
    log_probs = model(torch.tensor(row.sequence[:-1])).logits.detach().log_softmax(dim=1)[-12:]
    errors = log_probs[range(12), row.reply.tokens] - torch.tensor([one.value for one in row.reply.logprobs])
    assert errors.abs().median() < 0.1 and not StepGraphs.has_failed
