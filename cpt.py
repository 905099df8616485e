"""Continue pretraining a model on the documents of one domain, or on longer ones."""

from dataclasses import dataclass, replace

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.flags import option, option_by_origin
from xihe.dataset import train_and_validation
from xihe.model import XiheConfig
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
    yarn: bool = option(False, "extend the context to --max_seq_len, by YaRN")


def with_yarn(config: XiheConfig, trained_length: int, max_seq_len: int) -> XiheConfig:
    """A context that is extended again is still scaled from its first length."""
    if config.rope_scaling and not config.yarn:
        raise UserError("this model has Llama 3's RoPE scaling, which --yarn cannot be added to")
    if max_seq_len <= trained_length:
        raise UserError(f"the context is {trained_length:,} tokens already. --yarn needs a higher --max_seq_len")
    original = config.yarn["original_max_position_embeddings"] if config.yarn else trained_length
    log(f"Extending the context from {trained_length:,} to {max_seq_len:,} tokens, by YaRN")
    yarn = {"rope_type": "yarn", "factor": max_seq_len / original, "original_max_position_embeddings": original}
    return replace(config, rope_scaling=yarn)


def main(options: Options) -> RunResult:
    start, options = find_start(options, options.save_as)
    start, stage = stage_from(start, options.save_as)
    model = start.load(options.dropout, options.rope_theta)
    train, validation = train_and_validation("text", stage.tokenizer, options)
    if options.yarn:
        model.config = with_yarn(model.config, start.facts().max_seq_len, options.max_seq_len)
        stage = replace(stage, extends_context=True)
    return fit(model, DatasetUpdates(train, validation, options), next_token_loss, options, stage)


if __name__ == "__main__":
    run(main, Options)
