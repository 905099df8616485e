"""The processes of one run: one, or those that torchrun started."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from xihe.batch import in_batches


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def share(self, samples: Sequence[int], batch_size: int) -> list[Sequence[int]]:
        """This rank's batches. With few samples there may be none."""
        return in_batches(samples[self.rank :: self.size], batch_size)

    def in_step(self, samples: Sequence[int], batch_size: int) -> tuple[list[Sequence[int]], int]:
        """The same, and their number. Ranks talk during a pass, so stand-ins follow until all make as many passes."""
        mine, passes = self.share(samples, batch_size), math.ceil(len(samples) / (batch_size * self.size))
        return mine + [samples[:1]] * (passes - len(mine)), len(mine)

    def sum(self, values: Tensor) -> list[float]:
        """Add `values` up over all ranks. Every rank gets the result, so all take the same decisions."""
        if self.size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def gather(self, mine: Any) -> list[Any]:
        """Every rank's object, in the order of the ranks."""
        everyone = [mine] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, mine)
        return everyone

    def wait(self) -> None:
        if self.size > 1:
            dist.barrier()


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks()
        return
    on_cuda = device.type == "cuda"
    dist.init_process_group("nccl" if on_cuda else "gloo", device_id=device if on_cuda else None)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
