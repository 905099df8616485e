"""Fine-tune all of a model's weights on chats. Only the answers are targets."""

from dataclasses import dataclass

import torch

from dataset import train_and_validation
from model import XiheForCausalLM
from xihe.adapters.adapter import Adapter
from xihe.adapters.stored import NewAdapter
from xihe.cli import option, run
from xihe.training.loop import fit
from xihe.training.objective import next_token_loss
from xihe.training.options import AdapterOptions, FinetuneOptions
from xihe.training.stage import Stage, find_source, find_start


@dataclass(kw_only=True)
class Options(FinetuneOptions):
    save_as: str = option("Instruct", "role to write")
    learning_rate: float = option(5e-4, "the peak rate", above=0)


def main(options: Options) -> None:
    source, stage = find_start(options, options.save_as)
    model = source.load(XiheForCausalLM.from_state, dropout=options.dropout, rope_theta=options.rope_theta)
    train, validation = train_and_validation("chat", stage.tokenizer, options)
    fit(model, train, validation, next_token_loss, options, stage)


def tune_adapter(options: AdapterOptions, adapter: Adapter, name: str) -> None:
    """The same recipe with the model frozen, for lora_sft.py and its six siblings."""
    source = find_source(options)
    base = source.load(XiheForCausalLM.from_state, dropout=options.dropout, rope_theta=options.rope_theta)
    stage = Stage(NewAdapter.on(source, base, adapter, name), source.tokenizer(), source)
    train, validation = train_and_validation("chat", stage.tokenizer, options)
    torch.manual_seed(options.seed)
    fit(adapter.apply(base, stage.tokenizer), train, validation, next_token_loss, options, stage)


if __name__ == "__main__":
    run(main, Options)
