"""Fine-tune a soft prompt: embeddings that go before every chat."""

from dataclasses import dataclass

from xihe.adapters.prompt import PromptTuning
from xihe.base.cli import run
from xihe.base.flags import option, option_by_origin
from xihe.training.adapter_sft import AdapterOptions, tune_adapter
from xihe.training.run import RunResult


@dataclass(kw_only=True)
class Options(PromptTuning, AdapterOptions):
    adapter_name: str = option("Default", "a name for the adapter", alias="prompt_name")
    learning_rate: float = option_by_origin(1e-1, 3e-2, "peak learning rate", above=0)


def main(options: Options) -> RunResult:
    return tune_adapter(options, options.adapter_name, options)


if __name__ == "__main__":
    run(main, Options)
