"""DDP and FSDP against one process. Under torchrun, this file is also the program of each rank."""

import importlib
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import (
    MOE,
    TINY,
    as_flags,
    environment,
    interrupted,
    random_model,
    record,
    run,
    script,
    train,
    train_adapter,
    weights_of,
    write_rows,
)
from xihe.base.errors import UserError
from xihe.base.interrupts import StopRequest
from xihe.data.batch import Batch
from xihe.store.checkpoint import Checkpoint
from xihe.store.runs import read_metrics
from xihe.training.loop import train_step
from xihe.training.objective import next_token_loss
from xihe.training.optim import Optimizer
from xihe.training.options import TrainOptions
from xihe.training.parallel import Ranks, parallelize, process_group
from xihe.training.plan import Plan
from xihe.training.updates import Update

# 24 documents, 5 of them held out: an epoch is updates of 12 and 7 samples. So ranks differ in their number of
# batches, both in the short update and in validation.
RUN = {"model_name": "Tiny", "max_seq_len": 32, "epochs": 3, "val_ratio": 0.21, "eval_interval": 1, "log_interval": 1}
RUN |= TINY | {"device": "cpu", "batch_size": 1}
KINDS = {
    "dense": {},
    "moe": MOE | {"num_routed_experts": 5, "aux_loss_alpha": 0.5},  # which no number of ranks here divides
    "adamw": {"optimizer": "adamw", "gradient_checkpointing": True, "grad_clip": 0.1},
}


def pretraining(folder, documents, ranks, kind="dense", **settings):
    settings |= {"save_dir": str(folder), "data_path": [documents], "accumulation_steps": 12 // ranks}
    return {"script": "pretrain", "settings": RUN | KINDS[kind] | settings}


def do(job):
    module = importlib.import_module(job["script"])
    settings = job["settings"] | {"save_dir": Path(job["settings"]["save_dir"])}
    with interrupted(job["stop"]) if "stop" in job else nullcontext():
        module.main(module.Options(**settings))


def on_ranks(ranks, jobs):
    run(script("tests/training/test_parallel.py", json.dumps(jobs), ranks=ranks))


def assert_same_run(first, second, role="Base", name="Tiny"):
    one, other = (Checkpoint(folder, name, role) for folder in (first, second))
    expected, found = weights_of(one), weights_of(other)
    assert found.keys() == expected.keys()
    for key, weight in expected.items():  # Adam magnifies the rounding in a gradient near zero, so a few differ more
        difference = (found[key] - weight).abs()
        assert difference.mean() < 1e-5 and difference.max() < 2e-4, key
    rows = [[row | {"tokens_per_second": 0} for row in read_metrics(done.run_dir)] for done in (one, other)]
    assert len(rows[0]) > 1 and rows[1] == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in rows[0]]
    assert not list(other.run_dir.glob("optimizer-*"))


def record_in(folder):
    return record(Checkpoint(folder, "Tiny", "Base"))


@pytest.fixture(scope="module")
def alone(tmp_path_factory, documents):
    folder = tmp_path_factory.mktemp("alone")
    for kind in KINDS:
        do(pretraining(folder / kind, documents, 1, kind))
    return folder


def test_ddp_and_fsdp_equal_one_process_also_as_two_nodes(tmp_path, documents, alone):
    ways = [(kind, way) for kind in KINDS for way in ("ddp", "fsdp")]
    jobs = [pretraining(tmp_path / kind / way, documents, 2, kind, parallel=way) for kind, way in ways]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={port}", "--local-addr=127.0.0.1"]
    with ExitStack() as stack:
        commands = [[*launcher, f"--node_rank={node}", __file__, json.dumps(jobs)] for node in range(2)]
        nodes = [stack.enter_context(subprocess.Popen(command, env=environment())) for command in commands]
        for node in nodes:
            stack.callback(node.terminate)
        assert [node.wait(600) for node in nodes] == [0, 0]
    for kind, way in ways:
        assert_same_run(alone / kind, tmp_path / kind / way)
        assert (record_in(tmp_path / kind / way)["ranks"], record_in(tmp_path / kind / way)["sharded"]) == (
            2,
            way == "fsdp",
        )


def test_the_later_stages_equal_one_process_under_fsdp(tmp_path, tuned, chats):
    rows = [{"prompt": f"{n}?", "chosen": "好" * (1 + n), "rejected": f"no {n}"} for n in range(7)]
    stages = {
        "full_sft": {"data_path": [chats]},
        "dpo": {"data_path": [write_rows(tmp_path / "pairs.jsonl", rows)], "learning_rate": 2e-4},
        "distillation": {"data_path": [chats], "init_from": "Base", "teacher_name": tuned.name},
    }

    def jobs(folder, **common):
        shutil.copytree(tuned.save_dir, folder)
        common |= {"save_dir": str(folder), "device": "cpu", "log_interval": 1, "val_ratio": 0.2}
        return [{"script": name, "settings": own | common | {"save_as": name}} for name, own in stages.items()]

    for job in jobs(tmp_path / "one", batch_size=4):
        do(job)
    on_ranks(2, jobs(tmp_path / "two", batch_size=2, parallel="fsdp"))
    for role in stages:
        assert_same_run(tmp_path / "one", tmp_path / "two", role, tuned.name)


def test_an_fp16_overflow_in_one_ranks_shard_is_skipped_by_all(tmp_path):
    run(script("tests/training/test_parallel.py", "overflow", tmp_path, ranks=2))
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_bytes()) == [[False, 2048], [True, 2048]]


def overflow_once(ranks):
    """Whether each of two steps moved the weights, and the loss scale after it."""
    model, options = random_model().train(), TrainOptions(data_path=[])
    objective = parallelize(model, next_token_loss, "fsdp", ranks)
    optimizer = Optimizer(model.named_parameters(), options, torch.device("cpu"), torch.float16)
    batch, unscale = Batch.pack([(np.arange(13), np.ones(13, bool))]), optimizer.unscale

    def overflowing():
        if (step, ranks.rank) == (1, 1):
            model.norm.weight.grad.to_local()[0] = math.inf
        unscale()

    optimizer.unscale, optimizer.dtype = overflowing, torch.float32  # the scaler, but no overflow of fp16's own
    for step in (1, 2):
        before = [weight.to_local().clone() for weight in optimizer.weights]
        train_step(
            model, Update(step, [batch], 1, 2, 24), objective, optimizer, Plan(32, options, ranks), StopRequest()
        )
        moved = any(not torch.equal(old, new.to_local()) for old, new in zip(before, optimizer.weights, strict=True))
        yield moved, optimizer.scaler.get_scale()


def test_a_run_resumes_on_other_numbers_of_ranks_sharded_or_not(tmp_path, documents, alone):
    def leg(ranks, **settings):
        return [pretraining(tmp_path / kind, documents, ranks, kind, **settings) for kind in ("dense", "moe")]

    for job in leg(1):
        do(job | {"stop": 2})
    on_ranks(2, [job | {"stop": 3} for job in leg(2, parallel="fsdp")])
    on_ranks(3, [job | {"stop": 4} for job in leg(3, parallel="fsdp")])
    for job, kind in zip(leg(1), ("dense", "moe"), strict=True):
        (shards,) = (tmp_path / kind).glob("runs/*/optimizer-*")
        assert len(list(shards.glob("*.distcp"))) == 3
        do(job)
        assert len(record_in(tmp_path / kind)["resumed_at"]) == 3
        assert_same_run(alone / kind, tmp_path / kind)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
def test_killing_a_rank_loses_only_the_work_since_the_last_save(tmp_path, documents):
    flags = RUN | {"parallel": "fsdp", "batch_size": 2, "max_steps": 40, "save_interval": 6, "val_ratio": 0}
    command = script("pretrain.py", documents, *as_flags(flags | {"save_dir": tmp_path / "b"}), ranks=2)
    run_dir = tmp_path / "b" / "runs" / "Tiny-Base"
    with subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL) as launcher:
        try:
            while len(read_metrics(run_dir)) < 14:
                assert launcher.poll() is None
                time.sleep(0.005)
            children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
            os.kill(int(children[-1]), signal.SIGKILL)
            assert launcher.wait(120) != 0
        finally:
            launcher.terminate()
    logged = len(read_metrics(run_dir))
    run(command)
    (resumed_at,) = record_in(tmp_path / "b")["resumed_at"]
    assert resumed_at % 6 == 0 and logged - 6 <= resumed_at <= logged
    train(tmp_path / "a", documents, **flags | {"batch_size": 4})
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_an_adapter_refuses_fsdp(tmp_path, chats):
    with pytest.raises(UserError, match="train all weights"):
        train_adapter(tmp_path, chats, "lora", parallel="fsdp")


if __name__ == "__main__":
    with process_group(torch.device("cpu")):  # one start-up for all the jobs
        joined = Ranks.from_environment()
        if sys.argv[1] == "overflow":
            Path(sys.argv[2], f"{joined.rank}.json").write_text(json.dumps(list(overflow_once(joined))))
        else:
            for each in json.loads(sys.argv[1]):
                do(each)
