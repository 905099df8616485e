"""Choosing where, and in what precision, to compute."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from xihe.base.console import log
from xihe.base.errors import UserError

DType = Literal["auto", "float32", "bfloat16", "float16"]
DEVICE_HELP = "auto, cpu, mps, cuda or cuda:N"
WIDE_ENOUGH_FOR_BF16 = 256  # narrower matrices are too small to gain much


def choose_device(name: str) -> torch.device:
    under_torchrun = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if name != "cpu" and not torch.cuda.is_available():
        mention_unused_card()
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and not under_torchrun  # MPS has no collectives
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if name == "cuda" or (name.startswith("cuda:") and under_torchrun):
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    available += ["mps"] * torch.backends.mps.is_available()
    if name not in available:
        raise UserError(f"--device {name} is not available. This machine has: {', '.join(available)}")
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a slow new plan for each length, and ours all differ
        torch.backends.cudnn.allow_tf32 = False  # or P-tuning's LSTM would round fp32 to 10 bits
    return device


@cache
def mention_unused_card() -> None:
    """PyPI's torch for Windows has no CUDA, and a run on the CPU would only seem slow."""
    program = shutil.which("nvidia-smi")
    if not program or "CUDA_VISIBLE_DEVICES" in os.environ:  # the user may have hidden the card
        return
    if subprocess.run([program, "-L"], stdin=subprocess.DEVNULL, capture_output=True).stdout.startswith(b"GPU "):
        cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "is built for the CPU alone"
        log(
            f"This machine has an NVIDIA card that torch cannot use: torch {torch.__version__} {cause}. "
            "To use it, uninstall torch and install the build that https://pytorch.org/get-started/locally/ names."
        )


def cpu_has_bf16() -> bool:
    """With instructions for it, bf16 matmuls are several times faster than fp32. Without, 100 times slower."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def choose_dtype(name: DType, device: torch.device, hidden_size: int = 0) -> torch.dtype:
    """The precision of matrix multiplications. Weights and optimizer state are always fp32.

    `hidden_size` is that of a native model in training. On a CPU, auto takes bf16 only for one that is wide enough.
    """
    if device.type == "cpu":
        if (name == "bfloat16" or (name == "auto" and hidden_size >= WIDE_ENOUGH_FOR_BF16)) and cpu_has_bf16():
            return torch.bfloat16
        if name not in ("auto", "float32"):
            log(f"Using float32, not {name}, which this CPU would compute many times slower.")
        return torch.float32
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
    if name == "bfloat16" and not has_bf16:
        raise UserError(f"{device_name(device)} has no bfloat16. Use --dtype float16")
    if name == "auto":
        return torch.bfloat16 if has_bf16 else torch.float16
    return getattr(torch, name)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half)


def device_of(model: torch.nn.Module) -> torch.device:
    return next(model.parameters()).device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})" if device.type == "cpu" else device.type


def linux_peak_memory(process: int | str) -> int | None:
    """Bytes. getrusage will not do, since a child starts from its parent's peak."""
    status = Path(f"/proc/{process}/status")
    found = status.exists() and re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())
    return 1024 * int(found[1]) if found else None


def peak_memory(device: torch.device) -> int | None:
    """Bytes: the card's on CUDA, otherwise the process's. Windows does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":
        return linux_peak_memory("self")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
