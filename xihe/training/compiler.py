"""torch.compile, when it pays and works."""

import torch
from torch import nn

from xihe.base.console import advice, log
from xihe.base.devices import autocast, device_of
from xihe.base.errors import UserError
from xihe.model import MLP, Attention, RMSNorm, XiheForCausalLM
from xihe.training.objective import Objective
from xihe.training.updates import Update

# Compiling takes up to a minute, and on a CPU saves only a few hundredths, so it pays in a run of half an hour or more.
# The run's size is judged by its arithmetic, not by a clock, so that a resumed run decides alike.
_WORTHWHILE_FLOPS = {"cpu": 1e15, "cuda": 2e16}


def parts_to_compile(model: XiheForCausalLM) -> list[nn.Module]:
    """The modules whose work is on [T, ...] tensors, so that one compiled kernel serves every batch."""
    parts: list[nn.Module] = [module for module in model.modules() if isinstance(module, RMSNorm | Attention | MLP)]
    if device_of(model).type == "cuda" and not model.config.use_moe and all(map(_may_compile, model.layers)):
        parts = list(model.layers)  # there attention is one call, whatever the samples' lengths
    return list(filter(_may_compile, parts))


def _may_compile(part: nn.Module) -> bool:
    return not any(getattr(module, "stays_eager", False) for module in part.modules())


def compile_if_worthwhile(model: XiheForCausalLM, mode: str, tokens: float) -> bool:
    """Compile the model in place, and say whether that was done."""
    device = device_of(model)
    flops = 6 * sum(weight.numel() for weight in model.parameters()) * tokens
    if mode == "off" or (mode == "auto" and flops < _WORTHWHILE_FLOPS.get(device.type, float("inf"))):
        return False
    log("Compiling, which takes about a minute the first time" + advice(" (--compile off skips it)"))
    try:  # on a toy first, so that a missing compiler leaves the model as it was
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0]
        if mode == "on":
            raise UserError(f"--compile on needs a C++ compiler (and Triton, for CUDA): {reason}") from None
        log(f"Training without torch.compile, which does not work here: {reason}")
        return False
    for part in parts_to_compile(model):
        if isinstance(part, Attention):  # the rest of it depends on the samples' lengths
            part.qkv = torch.compile(part.qkv, dynamic=True)  # type: ignore[method-assign]
        else:
            part.forward = torch.compile(part.forward, dynamic=True)  # FSDP's hooks stay outside
    return True


def warm_up_compiler(model: XiheForCausalLM, first: Update, objective: Objective, dtype: torch.dtype) -> None:
    """Kernels are tuned to the first batch that they see, so a resumed run must show them the same one."""
    device = device_of(model)
    for batch in first.batches:
        with autocast(device, dtype):
            loss = objective(model, batch.to(device))
        (loss.total / first.num_targets).backward()
    model.zero_grad()
