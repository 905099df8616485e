"""FSDP2: each rank holds a slice of every weight, of its gradient and of its optimizer state.

A sliced tensor is a DTensor. `whole` and `sliced_like` pass plain tensors through, so their callers need not care.
"""

from typing import Any

from torch import Tensor

from xihe.training.ranks import Ranks


def shard(model: Any, ranks: Ranks) -> None:
    """A block is gathered for its own pass alone. The embeddings stay gathered, since the loss uses them too."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(next(model.parameters()).device.type, (ranks.size,))
    for block in model.layers:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)


def is_sliced(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """Every rank must ask for the same tensors in the same order."""
    return tensor.full_tensor() if is_sliced(tensor) else tensor


def sliced_like(weight: Any, tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that all ranks have whole."""
    if not is_sliced(weight):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
