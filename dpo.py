"""Align a chat model with preference pairs, by DPO."""

from dataclasses import dataclass, replace

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.files import file_fingerprint
from xihe.base.flags import option, option_by_origin
from xihe.dataset import train_and_validation
from xihe.objectives.dpo import DPO, PAIR_LENGTH, PairUpdates
from xihe.store.find import AdapterChoice
from xihe.training.divergence import chosen_token_loss
from xihe.training.loop import fit
from xihe.training.options import FinetuneOptions
from xihe.training.run import RunResult
from xihe.training.stage import find_start, stage_from


@dataclass(kw_only=True)
class Options(DPO, AdapterChoice, FinetuneOptions):
    may_change_on_resume = FinetuneOptions.may_change_on_resume | {"peft_method", "adapter_name", "adapter_path"}
    usual_start = "Instruct"

    init_from: str = option("", "role to start from, and the reference (default: the adapter's, Instruct or Imported)")
    save_as: str = option("DPO", "role to write")
    max_seq_len: int = option(PAIR_LENGTH, "tokens per chat; longer pairs are dropped", at_least=1, at_most=32768)
    learning_rate: float = option_by_origin(1e-5, 3e-6, "peak learning rate", above=0)


def main(options: Options) -> RunResult:
    adapter = options.find_adapter(options.init_from or None)
    name, role = (adapter.base.name, adapter.base.role) if adapter else (options.model_name, options.init_from)
    options = replace(options, model_name=name, init_from=role)
    start, options = find_start(options, options.save_as, merged=adapter.label if adapter else "")
    start, stage = stage_from(start, options.save_as)
    if options.dropout:
        log("DPO trains without dropout, which would make the model differ from its own reference.")
    if adapter:
        adapter.base = start
        model = adapter.merged(options.rope_theta)
        inputs, length = {"adapter": file_fingerprint(adapter.weights_path)}, adapter.facts().max_seq_len
        stage = replace(stage, previous_run=adapter.run_dir, inputs=inputs, adapter_length=length)
    else:
        model = start.load(rope_theta=options.rope_theta)
    train, validation = train_and_validation("pair", stage.tokenizer, options)
    stage = replace(stage, watch=chosen_token_loss(options.beta, options.length_normalize))
    return fit(model, PairUpdates(train, validation, options), options.loss, options, stage)


if __name__ == "__main__":
    run(main, Options)
