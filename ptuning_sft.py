"""Fine-tune with P-tuning: a soft prompt that comes from a small encoder."""

from dataclasses import dataclass

from full_sft import tune_adapter
from xihe.adapters.ptuning import PTuning
from xihe.cli import option, run
from xihe.training.options import AdapterOptions


@dataclass(kw_only=True)
class Options(PTuning, AdapterOptions):
    ptuning_name: str = option("Default", "a name for the adapter, which is its --adapter_name later")
    learning_rate: float = option(3e-3, "the peak rate", above=0)


def main(options: Options) -> None:
    tune_adapter(options, options, options.ptuning_name)


if __name__ == "__main__":
    run(main, Options)
