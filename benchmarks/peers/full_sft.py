"""Fine-tune with trl's SFTTrainer, and peft for LoRA, on our tokens and targets."""

from dataclasses import dataclass

import datasets
from trl import SFTConfig, SFTTrainer

from benchmarks.peers import chats
from benchmarks.peers.models import stock_tokenizer, stock_with_weights, with_lora
from benchmarks.peers.trainer import arguments, group_by_length, labelled_rows, train
from xihe.base.cli import run
from xihe.base.devices import choose_device, choose_dtype
from xihe.base.flags import option
from xihe.training.stage import find_start


@dataclass(kw_only=True)
class Options(chats.Options):
    packed: bool = option(False, "join each batch into one row, instead of grouping the chats by length")


def main(options: Options) -> None:
    source, options = find_start(options)
    model = stock_with_weights(source, use_cache=False, attention=options.attention)
    if options.lora:
        model = with_lora(model, choose_dtype(options.dtype, choose_device(options.device)))
    rows = datasets.Dataset.from_list(labelled_rows(source, options))
    args = arguments(SFTConfig, options, max_length=None, padding_free=options.packed)
    trainer = SFTTrainer(model, args, train_dataset=rows, processing_class=stock_tokenizer(source))
    if not options.packed:
        group_by_length(trainer, list(map(len, rows["input_ids"])))
    train(trainer)


if __name__ == "__main__":
    run(main, Options)
