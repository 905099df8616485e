"""Continue pretraining a model on the documents of one domain."""

from dataclasses import dataclass

from xihe.base.cli import run
from xihe.base.flags import option, option_by_origin
from xihe.dataset import train_and_validation
from xihe.training.loop import fit
from xihe.training.objective import next_token_loss
from xihe.training.options import FinetuneOptions
from xihe.training.run import RunResult
from xihe.training.stage import find_start, stage_from
from xihe.training.updates import DatasetUpdates


@dataclass(kw_only=True)
class Options(FinetuneOptions):
    save_as: str = option("CPT", "role to write")
    learning_rate: float = option_by_origin(3e-4, 1e-4, "peak learning rate", above=0)


def main(options: Options) -> RunResult:
    start, options = find_start(options, options.save_as)
    start, stage = stage_from(start, options.save_as)
    model = start.load(options.dropout, options.rope_theta)
    train, validation = train_and_validation("text", stage.tokenizer, options)
    return fit(model, DatasetUpdates(train, validation, options), next_token_loss, options, stage)


if __name__ == "__main__":
    run(main, Options)
