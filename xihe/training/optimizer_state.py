"""How the optimizer's state is stored: in the resume file, or under FSDP as a distributed checkpoint beside it.

There each rank writes its own shards. Either form loads on any number of ranks, sharded or not.
"""

import io
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from xihe.base.errors import UserError, explain_full_disk
from xihe.store.weights import verify_checksums
from xihe.training.optim import Optimizer
from xihe.training.parallel import is_sharded, shard_like

_FOLDER = "optimizer-"
_INDEX_PARTS = {
    *("Metadata", "MetadataIndex", "StorageMeta", "_StorageInfo", "TensorStorageMetadata", "ChunkStorageMetadata"),
    *("TensorProperties", "_MEM_FORMAT_ENCODING", "_get_layout", "Size", "float32"),
}


def _moments(optimizer: Optimizer, state: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str, Tensor]]:
    """Each tensor of `state` that has a weight's shape: a name for it, where it stands, and that weight."""
    for number, (part, saved) in enumerate(zip(optimizer.optimizers, state["parts"], strict=True)):
        weights = [weight for group in part.param_groups for weight in group["params"]]
        for index, entry in saved["state"].items():
            for key in sorted(entry.keys() - {"step"}):
                yield f"{number}.{index}.{key}", entry, key, weights[index]


def store_optimizer(optimizer: Optimizer, run_dir: Path, step: int) -> dict[str, Any]:
    """What goes in the resume file. Every rank must call this."""
    state = optimizer.state_dict()
    if not is_sharded(optimizer.weights[0]):
        return {"optimizer": state}
    from torch.distributed.checkpoint import state_dict_saver

    for part in state["parts"]:  # these are the optimizer's own dicts
        part["state"] = {index: dict(entry) for index, entry in part["state"].items()}
    shards = {}
    for name, entry, key, _ in _moments(optimizer, state):
        shards[name], entry[key] = entry[key], None
    # A new folder each time. The resume file names it only once it is complete, so a kill leaves the last one valid.
    with explain_full_disk(folder := run_dir / f"{_FOLDER}{step}"):
        state_dict_saver.save(shards, checkpoint_id=folder)
    return {"optimizer": state, "folder": folder.name}


class _IndexUnpickler(pickle.Unpickler):
    """torch reads a checkpoint's index with plain pickle, which would run whatever a stranger's file asks for."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "PosixPath":  # where it was written. Its module differs between Python versions
            return PurePosixPath
        if name not in _INDEX_PARTS or module.partition(".")[0] != "torch":
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint's index")
        return super().find_class(module, name)


def _read_shards(folder: Path, into: dict[str, Tensor]) -> None:
    from torch.distributed.checkpoint import CheckpointException, FileSystemReader, state_dict_loader

    class Reader(FileSystemReader):
        def read_metadata(self, *_: Any, **__: Any) -> Any:
            with (folder / ".metadata").open("rb") as file:
                return _IndexUnpickler(file).load()

    try:
        index = Reader(folder).read_metadata()  # here we can explain a failure; inside, torch would log a traceback
        for shard in index.storage_data.values():  # each is what torch.save writes, at its place in a rank's file
            with (folder / shard.relative_path).open("rb") as file:
                file.seek(shard.offset)
                verify_checksums(io.BytesIO(file.read(shard.length)))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that one process reads it all
            state_dict_loader.load(into, storage_reader=Reader(folder))
    except (Exception, CheckpointException) as error:  # a damaged file can raise nearly anything
        raise UserError(f"{folder} is missing or damaged ({type(error).__name__}). --restart starts over") from None


def restore_optimizer(optimizer: Optimizer, run_dir: Path, stored: dict[str, Any]) -> None:
    """`stored` is what `store_optimizer` returned, or empty for a new run."""
    if not stored:
        return
    state, folder, tensors = stored["optimizer"], stored.get("folder"), {}
    for name, entry, key, weight in _moments(optimizer, state):
        entry[key] = tensors[name] = torch.empty_like(weight) if folder else shard_like(weight, entry[key])
    if folder:
        _read_shards(run_dir / folder, tensors)
    optimizer.load_state_dict(state)
