"""Fine-tune with trl's SFTTrainer, on our tokens and targets."""

import sys
from dataclasses import dataclass
from typing import Any

import datasets
from trl import SFTConfig, SFTTrainer

import full_sft
from benchmarks.peers.models import stock_tokenizer, stock_with_weights
from benchmarks.peers.trainer import arguments, labelled_rows, train
from xihe.base.flags import option, parse
from xihe.training.stage import find_start


@dataclass(kw_only=True)
class Options(full_sft.Options):
    pad_to_max: bool = option(False, "pad every sample to --max_seq_len, not to the longest of its batch")
    group_by_length: bool = option(False, "put samples of like length in a batch, not random ones")


def main(options: Options) -> None:
    source, options = find_start(options)
    model, tokenizer = stock_with_weights(source, use_cache=False), stock_tokenizer(source)
    rows, length = labelled_rows(source, options), options.max_seq_len
    settings: dict[str, Any] = {"pad_to_multiple_of": length} if options.pad_to_max else {}
    settings |= {"train_sampling_strategy": "group_by_length"} if options.group_by_length else {}
    args = arguments(SFTConfig, options, **settings)
    train(SFTTrainer(model, args, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer))


if __name__ == "__main__":
    main(parse(Options, sys.argv[1:]))  # not cli.run, which would tune the allocator
