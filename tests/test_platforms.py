"""What differs between systems, as far as it can be tried on this one."""

import os
import platform
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import run
from xihe.base import console, contention, devices
from xihe.base.errors import UserError
from xihe.store.find import find_model
from xihe.training.parallel import choose_backend

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="for Linux with glibc")


@pytest.mark.parametrize(
    ("device", "has_nccl", "expected"), [("cuda", True, "nccl"), ("cuda", False, "gloo"), ("cpu", True, "gloo")]
)
def test_ranks_use_gloo_where_there_is_no_nccl(device, has_nccl, expected):
    assert choose_backend(device, has_nccl) == expected


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (r"out\quickstart", r"out\quickstart"),
        ("你好", "你好"),
        ("What's the capital of Spain?", '''"What's the capital of Spain?"'''),
        ("a&b", '"a&b"'),
        ("C:\\My models\\", '"C:\\My models\\\\"'),
        ('say "a > b"', '"say ""a > b"""'),
        ("", '""'),
    ],
)
def test_arguments_are_quoted_for_cmd_exe(monkeypatch, word, expected):
    monkeypatch.setattr(sys, "platform", "win32")
    assert console.quoted(word) == expected


def test_advice_on_windows_has_no_single_quotes(tmp_path, monkeypatch):
    (tmp_path / "my models").mkdir()
    (tmp_path / "my models" / "Tiny-config.json").touch()
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UserError, match=f'--save_dir "{tmp_path}/my models"'):
        find_model(tmp_path, None)


@pytest.mark.skipif(os.name != "posix" or torch.cuda.is_available(), reason="needs sh, and no card")
@pytest.mark.parametrize(
    ("listing", "device", "mentions"),
    [("GPU 0: NVIDIA GeForce RTX 4060", "auto", 1), ("GPU 0: Tesla T4", "cpu", 0), ("No devices found.", "auto", 0)],
)
def test_a_card_that_torch_cannot_use_is_mentioned_once(tmp_path, monkeypatch, capsys, listing, device, mentions):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listing}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices.mention_unused_card.cache_clear()
    assert devices.choose_device(device) == devices.choose_device(device)
    assert capsys.readouterr().err.count("an NVIDIA card that torch cannot use") == mentions


@on_glibc
@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")
def test_no_import_makes_a_tensor_before_the_allocator_is_tuned():
    program = (
        "import torch, xihe, pretrain, qlora_sft, dpo, distillation, quickstart; xihe.keep_freed_memory(); "
        "arrays = [torch.empty(2**20 + size) for size in range(5)]; print({x.data_ptr() % 4096 for x in arrays})"
    )
    assert run([sys.executable, "-c", program]).stdout == "{0}\n"


def test_threads_sleep_only_while_the_machine_is_crowded(monkeypatch):
    shares, seen, spares = [0.0, 0.1, 0.6, 0.5, 0.1, 0.02, 0.9, 0.9], [], []
    clock, totals = iter(range(100)), iter(np.cumsum([(0, 0), *((1 - share, share) for share in shares)], axis=0))
    start = contention.threads_that_sleep
    monkeypatch.setattr(contention, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(contention, "scheduled_seconds", lambda: next(totals))
    monkeypatch.setattr(contention, "threads_that_sleep", lambda: spares.append(start()) or spares[-1])
    for _ in contention.adapt_to_contention(shares):
        seen.append(sum(not spare._shutdown for spare in spares))
    assert seen == [0, 0, 0, 1, 1, 1, 0, 1]
    assert len(spares) == 2 and spares[-1]._shutdown


@on_glibc
@pytest.mark.skipif(os.cpu_count() < 2, reason="one core")
def test_the_spare_team_makes_waiting_threads_sleep_and_changes_no_sum():
    program = """
import os, resource
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from xihe.base.contention import threads_that_sleep
x = torch.rand(2**20)
def sleeps():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    sums = {(x.sum().item(), sum(range(3000))) for _ in range(300)}
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before, sums
_, expected = sleeps()
with threads_that_sleep():
    count, found = sleeps()
print(count > 150, found == expected)
"""
    assert run([sys.executable, "-c", program], OMP_NUM_THREADS="2").stdout == "True True\n"
