"""Align with trl's DPOTrainer, on our pairs. It scores the reference once, so it needs no second model either."""

from dataclasses import dataclass

import datasets
import numpy as np
from trl import DPOConfig

import dpo
from benchmarks.peers.models import stock_tokenizer, stock_with_weights
from benchmarks.peers.trainer import PeerFlags, arguments, group_by_length, train
from xihe.base.cli import run
from xihe.dataset import train_and_validation
from xihe.hf.dpo import TokenizedDPOTrainer, as_trl_row
from xihe.training.stage import find_start


@dataclass(kw_only=True)
class Options(PeerFlags, dpo.Options):
    pass


def main(options: Options) -> None:
    source, options = find_start(options)
    model = stock_with_weights(source, use_cache=False, attention=options.attention)
    pairs, _ = train_and_validation("pair", source.tokenizer(), options)
    rows = datasets.Dataset.from_list([as_trl_row(pairs, index) for index in range(len(pairs))])
    args = arguments(DPOConfig, options, beta=options.beta, precompute_ref_log_probs=True, max_length=None)
    trainer = TokenizedDPOTrainer(model, args=args, train_dataset=rows, processing_class=stock_tokenizer(source))
    group_by_length(trainer, np.maximum(pairs.chosen.samples["length"], pairs.rejected.samples["length"]).tolist())
    train(trainer)


if __name__ == "__main__":
    run(main, Options)
