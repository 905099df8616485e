"""torch.compile, when it pays and works."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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


def compiling_pays(model: XiheForCausalLM, tokens: float) -> bool:
    flops = 6 * sum(weight.numel() for weight in model.parameters()) * tokens
    return flops >= _WORTHWHILE_FLOPS.get(device_of(model).type, float("inf"))


@dataclass
class _Compiler:
    """After any failure to compile, all the functions that it has wrapped run as they were written."""

    is_required: bool
    has_failed: bool = False

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        from torch._dynamo.exc import TorchDynamoException

        compiled = torch.compile(function, dynamic=True)

        def call(*args: Any) -> Any:
            try:
                return (function if self.has_failed else compiled)(*args)
            except TorchDynamoException as error:  # a new kind of batch is compiled whenever it first comes
                self.give_up(error)
                return function(*args)

        return call

    def give_up(self, error: Exception) -> None:
        reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        if "UnicodeDecodeError" in reason:  # torch reads its own files in the system's code page
            reason += ". Setting the environment variable PYTHONUTF8 to 1 mends that"
        if self.is_required:
            raise UserError(f"--compile on needs a C++ compiler (and Triton, for CUDA), and failed: {reason}") from None
        log(f"Training without torch.compile, which does not work here: {reason}")
        self.has_failed = True


def compile_model(
    model: XiheForCausalLM, first: Update, objective: Objective, dtype: torch.dtype, is_required: bool
) -> bool:
    """Compile the model in place, and say whether that worked.

    Kernels are tuned to the first batch that they see, so a resumed run must show them the same `first` update.
    """
    from torch._dynamo.exc import TorchDynamoException

    log("Compiling, which takes about a minute the first time" + advice(" (--compile off skips it)"))
    compiler, device = _Compiler(is_required), device_of(model)
    try:  # on a toy first, where any error at all is the compiler's
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        compiler.give_up(error)
        return False
    for part in parts_to_compile(model):
        name = "qkv" if isinstance(part, Attention) else "forward"  # the rest of attention depends on the lengths
        setattr(part, name, compiler.wrap(getattr(part, name)))  # FSDP's hooks stay outside
    try:
        for batch in first.batches:
            with autocast(device, dtype):
                loss = objective(model, batch.to(device))
            (loss.total / first.num_targets).backward()
    except TorchDynamoException as error:  # the backward pass is compiled only when it runs
        compiler.give_up(error)
    model.zero_grad()
    compiler.is_required = False  # from here on, a failure must not cost the run
    return not compiler.has_failed
