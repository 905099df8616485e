"""Continue pretraining a model on the documents of one domain."""

from dataclasses import dataclass

from dataset import train_and_validation
from model import XiheForCausalLM
from xihe.cli import option, run
from xihe.training.loop import fit
from xihe.training.objective import next_token_loss
from xihe.training.options import FinetuneOptions
from xihe.training.stage import find_start


@dataclass(kw_only=True)
class Options(FinetuneOptions):
    save_as: str = option("CPT", "role to write")
    learning_rate: float = option(3e-4, "the peak rate", above=0)


def main(options: Options) -> None:
    source, stage = find_start(options, options.save_as)
    model = source.load(XiheForCausalLM.from_state, dropout=options.dropout, rope_theta=options.rope_theta)
    train, validation = train_and_validation("text", stage.tokenizer, options)
    fit(model, train, validation, next_token_loss, options, stage)


if __name__ == "__main__":
    run(main, Options)
