"""Fine-tune a prefix: keys and values that go before every chat, in every layer."""

from dataclasses import dataclass

from full_sft import tune_adapter
from xihe.adapters.prefix import PrefixTuning
from xihe.cli import option, run
from xihe.training.options import AdapterOptions


@dataclass(kw_only=True)
class Options(PrefixTuning, AdapterOptions):
    prefix_name: str = option("Default", "a name for the adapter, which is its --adapter_name later")
    learning_rate: float = option(2e-1, "the peak rate", above=0)


def main(options: Options) -> None:
    tune_adapter(options, options, options.prefix_name)


if __name__ == "__main__":
    run(main, Options)
