"""Train a new model from random weights to predict the next token of your documents."""

import torch

from xihe.base.cli import run
from xihe.base.console import log
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import train_and_validation
from xihe.model import XiheForCausalLM
from xihe.training.choices import Choices
from xihe.training.embeddings import init_from_counts
from xihe.training.loop import fit
from xihe.training.objective import next_token_loss
from xihe.training.pretrain_options import PretrainOptions
from xihe.training.ramp import RampUpdates
from xihe.training.run import RunResult
from xihe.training.stage import Stage
from xihe.training.updates import DatasetUpdates

Options = PretrainOptions


def main(asked: Options) -> RunResult:
    tokenizer = Tokenizer.load(asked.tokenizer_path)
    shapes = asked.shapes(tokenizer.vocab_size)  # one, unless --minutes or --size is to choose
    log("Starting from random weights")
    train, validation = train_and_validation("text", tokenizer, asked)
    choices = Choices(asked, shapes, train)
    options = choices.options
    torch.manual_seed(options.seed)
    model = XiheForCausalLM(choices.config)
    if options.embedding_init == "counts":
        init_from_counts(model, train)
    source = (RampUpdates if options.length_ramp else DatasetUpdates)(train, validation, options)
    source.state["chosen"] = choices.chosen
    return fit(model, source, next_token_loss, options, Stage(choices.target, tokenizer))


if __name__ == "__main__":
    run(main, Options)
