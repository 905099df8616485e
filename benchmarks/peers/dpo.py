"""Align with trl's DPOTrainer, on our pairs. It scores the reference once, so it needs no second model either."""

import sys

import datasets
from trl import DPOConfig

from benchmarks.peers.models import stock_tokenizer, stock_with_weights
from benchmarks.peers.trainer import arguments, train
from dpo import Options
from xihe.base.flags import parse
from xihe.dataset import train_and_validation
from xihe.hf.dpo import TokenizedDPOTrainer, as_trl_row
from xihe.training.stage import find_start


def main(options: Options) -> None:
    source, options = find_start(options)
    model, tokenizer = stock_with_weights(source, use_cache=False), stock_tokenizer(source)
    pairs, _ = train_and_validation("pair", source.tokenizer(), options)
    rows = datasets.Dataset.from_list([as_trl_row(pairs, index) for index in range(len(pairs))])
    args = arguments(DPOConfig, options, beta=options.beta, precompute_ref_log_probs=True, max_length=None)
    train(TokenizedDPOTrainer(model, args=args, train_dataset=rows, processing_class=tokenizer))


if __name__ == "__main__":
    main(parse(Options, sys.argv[1:]))  # not cli.run, which would tune the allocator
