"""Pretrain Llama or Qwen2-MoE with transformers' Trainer, on our tokens and our validation set."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

import pretrain
from benchmarks.peers.models import new_model
from benchmarks.peers.trainer import PeerFlags, arguments, train
from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import autocast
from xihe.base.flags import option
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import Dataset, train_and_validation
from xihe.hf.wrapper import HFModel
from xihe.training.objective import evaluate, next_token_loss


@dataclass(kw_only=True)
class Options(PeerFlags, pretrain.Options):
    batch_size: int = option(8, "samples per batch", at_least=1)
    learning_rate: float = option(1e-3, "peak learning rate", above=0)
    weight_decay: float = option(0.1, "of all matrices", at_least=0)


def blocks(data: Dataset, length: int) -> list[dict[str, Any]]:
    """The text joined and cut into full rows, as transformers' own example does it. So the peer pads nothing."""
    tokens = np.concatenate([data[index][0][:-1] for index in range(len(data))])
    rows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
    return [{"input_ids": row, "labels": row} for row in rows]


def main(options: Options) -> None:
    tokenizer = Tokenizer.load(options.tokenizer_path)
    ours = options.shapes(tokenizer.vocab_size)[0]
    data, validation = train_and_validation("text", tokenizer, options)
    balance = {"output_router_logits": True, "router_aux_loss_coef": options.aux_loss_alpha} if ours.use_moe else {}
    transformers.set_seed(options.seed)
    model = new_model(ours, options.max_seq_len, options.attention, use_cache=False, **balance)
    args = arguments(transformers.TrainingArguments, options)
    train(transformers.Trainer(model, args, train_dataset=blocks(data, options.max_seq_len)))
    if len(validation):
        with autocast(model.device, torch.bfloat16 if args.bf16 else torch.float32):
            loss = evaluate(HFModel(model), validation, next_token_loss, options.batch_size)["loss"]
        log(f"val_loss {loss:.4f}")


if __name__ == "__main__":
    run(main, Options)
