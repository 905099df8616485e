"""Fine-tune with transformers' Trainer, and peft for LoRA, on our tokens and targets in batches grouped by length."""

from dataclasses import dataclass

import torch
import transformers

import full_sft
from benchmarks.peers.models import stock_tokenizer, stock_with_weights, with_lora
from benchmarks.peers.trainer import PeerFlags, arguments, labelled_rows, train
from xihe.base.cli import run
from xihe.base.devices import choose_device, choose_dtype
from xihe.base.flags import option
from xihe.training.stage import find_start


@dataclass(kw_only=True)
class Options(PeerFlags, full_sft.Options):
    lora: bool = option(False, "train a LoRA with our default settings, on a base in the precision of training")


def main(options: Options) -> None:
    source, options = find_start(options)
    model = stock_with_weights(source, use_cache=False, attention=options.attention)
    if options.lora:
        model = with_lora(model, choose_dtype(options.dtype, choose_device(options.device)))
    args = arguments(transformers.TrainingArguments, options, train_sampling_strategy="group_by_length")
    torch.backends.cuda.enable_cudnn_sdp(False)  # torch's default on an H100, which plans anew for each length
    collate = transformers.DataCollatorForSeq2Seq(stock_tokenizer(source), pad_to_multiple_of=8)
    train(transformers.Trainer(model, args, collate, labelled_rows(source, options)))


if __name__ == "__main__":
    run(main, Options)
