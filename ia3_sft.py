"""Fine-tune with IA3: vectors that rescale keys, values and MLP channels."""

from dataclasses import dataclass

from full_sft import tune_adapter
from xihe.adapters.ia3 import IA3
from xihe.cli import option, run
from xihe.training.options import AdapterOptions


@dataclass(kw_only=True)
class Options(IA3, AdapterOptions):
    ia3_name: str = option("Default", "a name for the adapter, which is its --adapter_name later")
    learning_rate: float = option(5e-2, "the peak rate", above=0)


def main(options: Options) -> None:
    tune_adapter(options, options, options.ia3_name)


if __name__ == "__main__":
    run(main, Options)
