"""On CUDA, a decoding step is recorded once and then replayed. Launching its kernels takes longer than running them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from xihe.base.console import log
from xihe.model import KVCache, NextTokens, XiheForCausalLM, to_device


def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A function that repeats `step`'s kernels, on whatever its input tensors hold by then."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # libraries set themselves up for a stream at their first call, which cannot be recorded
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            output = step()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@dataclass
class _RecordedCache:
    """Stands in for a cache while a step is recorded. Positions come from a tensor, and no shape depends on them."""

    cache: KVCache
    positions: Tensor

    @property
    def filled(self) -> list[int]:
        return [1] * len(self.positions)  # so that prompt tuning adds nothing

    def extend(self, lengths: Sequence[int]) -> NextTokens:
        return NextTokens(self.cache, slice(len(lengths)), self.positions, self.cache.capacity)


class StepGraphs:
    """The graphs that work on one cache: one for each power of two of rows. Spare rows of the cache fill them up."""

    device_type = "cuda"
    has_failed = False

    def __init__(self, model: Any, cache: KVCache) -> None:
        self._model, self._cache = model, cache
        self._recorded: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    @classmethod
    def if_possible(cls, model: object, cache: Any) -> Self | None:
        """A mixture of experts decides on the host how many rows each expert gets."""
        is_dense = isinstance(model, XiheForCausalLM) and not model.config.use_moe
        return cls(model, cache) if is_dense and cache.keys.device.type == cls.device_type else None

    def replay(self, tokens: list[int]) -> Tensor | None:
        """The logits after one more token in each of the first rows. None if the plain step has to do it."""
        rows, filled = len(tokens), self._cache.filled
        if self.has_failed or not all(filled[:rows]):  # a row's first token may bring virtual ones
            return None
        size = 1 << (rows - 1).bit_length()
        new = to_device(torch.tensor([tokens + [0] * (size - rows), filled[:size]]), self._cache.keys.device)
        if size not in self._recorded:
            stand_in = _RecordedCache(self._cache, new[1])
            try:
                self._recorded[size] = new, record(lambda: self._model(new[0], [1] * size, cache=stand_in).logits)
            except RuntimeError as error:
                log(f"Decoding without CUDA graphs, which is slower: {str(error).splitlines()[0]}")
                StepGraphs.has_failed = True
                return None
        inputs, replay = self._recorded[size]
        inputs.copy_(new)
        filled[:rows] = [length + 1 for length in filled[:rows]]
        return replay()[:rows]
