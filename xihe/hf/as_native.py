"""A transformers model behind the native model's call, so that the same objectives work on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from xihe.batch import Batch
from xihe.distillation.teacher import Teacher
from xihe.errors import UserError
from xihe.hf.models import context_of, load_model, load_tokenizer
from xihe.hf.notes import base_fingerprint


def pad(values: Tensor, lengths: Sequence[int], filler: int = 0) -> Tensor:
    return pad_sequence(list(values.split(list(lengths))), batch_first=True, padding_value=filler)


def padded_inputs(input_ids: Tensor, lengths: Sequence[int]) -> dict[str, Tensor]:
    return {"input_ids": pad(input_ids, lengths), "attention_mask": pad(torch.ones_like(input_ids), lengths)}


def _at(output: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    """From [B, virtual tokens + L, ...] to the rows for some of the packed tokens."""
    row, column = mask.nonzero()[positions].T
    return output[row, column - mask.size(1)]


class AsNative(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, input_ids: Tensor, lengths: Sequence[int], logits_at: Tensor) -> tuple[Tensor, None]:
        inputs = padded_inputs(input_ids, lengths)
        return _at(self.model(**inputs).logits, inputs["attention_mask"], logits_at), None


def load_teacher(name: str, device: torch.device, dtype: torch.dtype, four_bit: bool) -> Teacher:
    tokenizer, model = load_tokenizer(name), load_model(name, device, dtype, four_bit).eval()
    head = model.get_output_embeddings()

    def states(batch: Batch) -> Tensor:
        inputs = padded_inputs(batch.input_ids, batch.lengths)
        last = model.base_model(**inputs, use_cache=False).last_hidden_state
        return _at(last, inputs["attention_mask"], batch.target_at)

    with torch.no_grad():  # the head is applied apart, in chunks, which is right only if nothing follows it
        probe = torch.arange(100, 108, device=device)[None]
        if not torch.allclose(head(model.base_model(probe).last_hidden_state).float(), model(probe).logits.float()):
            raise UserError(f"{name} rescales its logits, which is not supported. Use it with distill_generate.py")
    weights = f"{base_fingerprint(name) or name}{', 4-bit' * four_bit}"
    return Teacher(Path(name).name, weights, tokenizer, context_of(model), states, head)
