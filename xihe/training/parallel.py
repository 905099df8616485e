"""Training on the ranks that torchrun started, by DDP or FSDP2. With one process, all of this does nothing."""

import atexit
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from xihe.base.interrupts import Interrupted
from xihe.data.batch import Batch, in_batches
from xihe.model import XiheForCausalLM

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def from_environment(cls) -> "Ranks":
        size = int(os.environ.get("WORLD_SIZE", "1"))
        return cls(int(os.environ["RANK"]), size) if size > 1 else cls()

    def batches(self, samples: Sequence[int], batch_size: int) -> list[Sequence[int]]:
        """This rank's batches. With few samples there may be none."""
        return in_batches(samples[self.rank :: self.size], batch_size)

    def padded_batches(self, samples: Sequence[int], batch_size: int) -> tuple[list[Sequence[int]], int]:
        """This rank's batches, then dummies until it has as many as any rank; and the number of real ones.

        Ranks communicate during a pass, so all must make the same number of passes.
        """
        mine, passes = self.batches(samples, batch_size), math.ceil(len(samples) / (batch_size * self.size))
        return mine + [samples[:1]] * (passes - len(mine)), len(mine)

    def sum(self, values: Tensor) -> Tensor:
        """Add `values` up over all ranks. Every rank gets the result, so all take the same decisions."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def any(self, mine: bool, device: torch.device) -> bool:
        return mine if self.size == 1 else bool(self.sum(torch.tensor([float(mine)], device=device)))

    def gather(self, mine: T) -> list[T]:
        """Every rank's object, in the order of the ranks."""
        everyone = [mine] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, mine)
        return everyone

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()


ALONE = Ranks()


def choose_backend(device: str, has_nccl: bool) -> str:
    """torch for Windows has no NCCL."""
    return "nccl" if device == "cuda" and has_nccl else "gloo"


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """The group lasts as long as the process, since a program may run several stages, and a second group would hang."""
    ranks = Ranks.from_environment()
    if ranks.size > 1 and not dist.is_initialized():
        backend = choose_backend(device.type, dist.is_nccl_available())
        dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
        atexit.register(dist.destroy_process_group)
    try:
        yield
    except Interrupted:  # all ranks stop together. One that left at once could exit while gloo still holds its tensors
        ranks.barrier()
        raise
    ranks.barrier()  # no rank goes on to read the result before the first has written it


class _ObjectiveModule(nn.Module):
    """DDP and FSDP follow one forward call. This makes that call the objective, however it uses the model."""

    def __init__(self, model: nn.Module, objective: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        return self.objective(model, batch)


def parallelize(
    model: XiheForCausalLM, objective: Callable[..., T], mode: Literal["ddp", "fsdp"], ranks: Ranks
) -> Callable[..., T]:
    """The same objective, whose backward pass now averages the gradient over the ranks.

    FSDP also shards the model in place: each rank keeps a part of every weight, gradient and optimizer state.
    """
    if ranks.size == 1:
        return objective
    root = _ObjectiveModule(model, objective)
    if mode == "ddp":
        return DistributedDataParallel(root)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model.head_weight.device.type, (ranks.size,))
    for block in model.layers:  # a block is gathered for its own pass alone
        fully_shard(block, mesh=mesh)
    fully_shard(root, mesh=mesh, reshard_after_forward=False)  # the embeddings stay gathered for the backward pass
    return root


def sync_gradients(objective: object, enabled: bool) -> AbstractContextManager[None]:
    """DDP needs to sync on an update's last batch only. FSDP syncs on each, to keep its gradients sharded."""
    return objective.no_sync() if isinstance(objective, DistributedDataParallel) and not enabled else nullcontext()


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. The next two pass a plain tensor through, so that their callers need not ask."""
    return hasattr(tensor, "full_tensor")


def full_tensor(tensor: Any) -> Tensor:
    """Gather the shards. Every rank must ask for the same tensors in the same order."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(weight: Any, tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor that every rank has in full."""
    if not is_sharded(weight):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
