"""Fine-tune with BitFit: a bias on every frozen projection."""

from dataclasses import dataclass

from full_sft import tune_adapter
from xihe.adapters.bitfit import BitFit
from xihe.cli import option, run
from xihe.training.options import AdapterOptions


@dataclass(kw_only=True)
class Options(BitFit, AdapterOptions):
    bitfit_name: str = option("Default", "a name for the adapter, which is its --adapter_name later")
    learning_rate: float = option(1e-2, "the peak rate", above=0)


def main(options: Options) -> None:
    tune_adapter(options, options, options.bitfit_name)


if __name__ == "__main__":
    run(main, Options)
