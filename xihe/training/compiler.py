"""torch.compile, when it pays and works."""

from collections.abc import Callable

import torch
from torch import nn

from xihe.console import log
from xihe.errors import UserError
from xihe.interfaces import LanguageModel

# Compiling takes up to a minute, and on a CPU saves only a few hundredths, so it pays in a run of half an hour or more.
# The run's size is judged by its arithmetic, not by a clock, so that a resumed run decides alike.
_WORTHWHILE_FLOPS = {"cpu": 1e15, "cuda": 2e16}


def parts_to_compile(model: LanguageModel) -> list[nn.Module]:
    parts = model.compilable_parts()
    return [part for part in parts if not any(getattr(module, "stays_eager", False) for module in part.modules())]


def compile_if_worthwhile(model: LanguageModel, mode: str, tokens: float, rehearse: Callable[[], None]) -> bool:
    """Compile the model in place. `rehearse` runs a forward and backward pass, and keeps nothing of it."""
    device = next(model.parameters()).device
    flops = 6 * sum(weight.numel() for weight in model.parameters()) * tokens
    if mode == "off" or (mode == "auto" and flops < _WORTHWHILE_FLOPS.get(device.type, float("inf"))):
        return False
    log("Compiling, which takes about a minute the first time (--compile off skips it)")
    try:  # on a toy first, so that a missing compiler leaves the model as it was
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0]
        if mode == "on":
            raise UserError(f"--compile on needs a C++ compiler (and Triton, for CUDA): {reason}") from None
        log(f"Training without torch.compile, which does not work here: {reason}")
        return False
    for part in parts_to_compile(model):
        part.compile(dynamic=True)
    rehearse()  # kernels are tuned to the first batch that they see, so a resumed run must show them the same one
    return True
