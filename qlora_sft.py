"""Fine-tune with QLoRA: LoRA on a base that is held in 4 bits."""

from dataclasses import dataclass

from xihe.adapters.qlora import QLoRA
from xihe.base.cli import run
from xihe.base.flags import option, option_by_origin
from xihe.training.adapter_sft import AdapterOptions, tune_adapter
from xihe.training.run import RunResult


@dataclass(kw_only=True)
class Options(QLoRA, AdapterOptions):
    adapter_name: str = option("Default", "a name for the adapter", alias="qlora_name")
    learning_rate: float = option_by_origin(2e-3, 1e-3, "peak learning rate", above=0)


def main(options: Options) -> RunResult:
    return tune_adapter(options, options.adapter_name, options)


if __name__ == "__main__":
    run(main, Options)
