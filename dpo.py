"""Align a chat model with preference pairs, by DPO."""

from dataclasses import dataclass, replace
from functools import partial

from dataset import train_and_validation
from model import XiheForCausalLM
from xihe.cli import option, run
from xihe.console import log
from xihe.files import file_fingerprint
from xihe.preference.objective import PAIR_LENGTH, Preference
from xihe.preference.scores import set_reference
from xihe.selection import AdapterChoice
from xihe.training.loop import fit
from xihe.training.options import FinetuneOptions
from xihe.training.stage import find_start


@dataclass(kw_only=True)
class Options(Preference, AdapterChoice, FinetuneOptions):
    init_from: str = option("", "role to start from, which is also the reference (default: Instruct, or the adapter's)")
    save_as: str = option("DPO", "role to write")
    max_seq_len: int = option(PAIR_LENGTH, "tokens per chat; longer pairs are dropped", at_least=1, at_most=32768)
    learning_rate: float = option(1e-5, "the peak rate", above=0)


def main(options: Options) -> None:
    adapter, build = options.adapter(options.init_from or None), XiheForCausalLM.from_state
    start = replace(options, model_name=adapter.base.name, init_from=adapter.base.role) if adapter else options
    source, stage = find_start(replace(start, init_from=start.init_from or "Instruct"), options.save_as)
    if options.dropout:
        log("DPO trains without dropout, which would make the model differ from its own reference.")
    if adapter:
        adapter.base = source
        config, weights = adapter.merged(build)
        model = build(config | {"rope_theta": options.rope_theta or config["rope_theta"]}, weights)
        stage = replace(stage, inputs={"adapter": file_fingerprint(adapter.path)})
    else:
        model = source.load(build, dropout=0.0, rope_theta=options.rope_theta)
    train, validation = train_and_validation("pair", stage.tokenizer, options)
    fit(model, train, validation, options.loss, options, stage, partial(set_reference, model, train, validation))


if __name__ == "__main__":
    run(main, Options)
