"""A transformers or peft model behind XiheForCausalLM's calls, so that our objectives and our decoding work on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from xihe.model import Output


def pad(values: Tensor, lengths: Sequence[int], filler: int = 0) -> Tensor:
    return pad_sequence(list(values.split(list(lengths))), batch_first=True, padding_value=filler)


def padded_inputs(input_ids: Tensor, lengths: Sequence[int]) -> dict[str, Tensor]:
    return {"input_ids": pad(input_ids, lengths), "attention_mask": pad(torch.ones_like(input_ids), lengths)}


def _unpad(output: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    """From [B, virtual tokens + L, ...] to the rows for some of the packed tokens."""
    row, column = mask.nonzero()[positions].T
    return output[row, column - mask.size(1)]


@dataclass
class _Cache:
    rows: list[int]  # where each of the engine's rows lies in the next two
    inner: Any = None  # transformers' own
    mask: Any = None  # [rows, tokens so far]

    def copy_row(self, row: int, source: "_Cache", source_row: int) -> None:
        self.rows[row] = self.rows[source_row]

    def clear_row(self, row: int) -> None:
        """The next pass drops every row that gets no token."""


class HFModel(nn.Module):
    needs_fixed_batches = True

    def __init__(self, model: Any, num_tokens: int | None = None) -> None:
        super().__init__()
        self.num_tokens: int = num_tokens or model.get_input_embeddings().num_embeddings
        self.model, self.training = model, model.training
        self.context: int = min(getattr(model.config, "max_position_embeddings", 2048), 32768)
        # peft puts virtual tokens before a row's left padding, and then numbers the positions as if there were none.
        has_virtual_tokens = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        self.max_rows = 1 if has_virtual_tokens else None

    def forward(
        self, input_ids: Tensor, lengths: Sequence[int], *, cache: _Cache | None = None, logits_at: Tensor
    ) -> Output:
        """With a cache, the logits are those of each row's last token, which is all that decoding asks for."""
        if cache is not None:
            return Output(self._decode(input_ids, lengths, cache), None)
        inputs = padded_inputs(input_ids, lengths)
        return Output(_unpad(self.model(**inputs).logits, inputs["attention_mask"], logits_at), None)

    def hidden_states(self, input_ids: Tensor, lengths: Sequence[int], *, at: Tensor) -> tuple[Tensor, None]:
        inputs = padded_inputs(input_ids, lengths)
        hidden = self.model.base_model(**inputs, use_cache=False).last_hidden_state
        return _unpad(hidden, inputs["attention_mask"], at), None

    def head(self, hidden: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(hidden)

    def new_cache(self, rows: int, capacity: int) -> _Cache:
        return _Cache(list(range(rows)))

    def _decode(self, input_ids: Tensor, lengths: Sequence[int], cache: _Cache) -> Tensor:
        """First every row's prompt, padded on the left; then one token of each row that has not finished."""
        model, new = self.model, [ids for ids in input_ids.split(list(lengths)) if len(ids)]
        ids, mask = (
            pad_sequence(rows, batch_first=True, padding_side="left") for rows in (new, list(map(torch.ones_like, new)))
        )
        if cache.inner is not None:
            # peft puts its virtual tokens before whatever it is given, so only the first call goes through it.
            model = model.get_base_model() if hasattr(model, "get_base_model") else model
            unfinished = cache.rows[: len(new)]
            if len(unfinished) < len(cache.mask):
                cache.inner.reorder_cache(torch.tensor(unfinished, device=ids.device))
            cache.rows, mask = list(range(len(new))), torch.cat([cache.mask[unfinished], mask], dim=1)
        inputs = {"input_ids": ids, "cache": cache.inner, "use_cache": True, "logits_to_keep": 1}
        if len(lengths) > 1:
            inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]}
        output = model(**inputs)
        cache.inner, cache.mask = output.cache, mask
        return output.logits[:, -1]
