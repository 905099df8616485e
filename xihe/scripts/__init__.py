"""The commands. Each is a script at the root of a clone, which a wheel carries in this folder."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from xihe import ROOT
from xihe.base.clock import start_command
from xihe.base.flags import describe, from_keywords

if (ROOT / "pretrain.py").exists():  # a clone
    __path__.append(str(ROOT))

COMMANDS = (
    *("quickstart", "prepare_text", "check_data", "train_tokenizer", "prepare_hf", "gene", "prepare_md_qa"),
    *("prepare_identity", "import_model", "pretrain", "cpt", "full_sft"),
    *("lora_sft", "qlora_sft", "bitfit_sft", "ia3_sft", "prompt_sft", "ptuning_sft", "prefix_sft", "peft_sft"),
    *("distill_generate", "distillation", "prepare_pairs", "dpo", "trl_dpo", "grpo"),
    *("chat", "eval_model", "convert_model", "serve"),
)


@cache
def as_function(name: str) -> Callable[..., Any]:
    """`xihe.NAME(flag=value)` is `python NAME.py --flag value`, but returns its result and raises its errors."""
    script = import_module(f"xihe.scripts.{name}")

    def command(data_path: object = None, /, **flags: object) -> Any:
        start_command()
        positional = {} if data_path is None else {"data_path": data_path}
        return script.main(from_keywords(script.Options, dict(**positional, **flags)))

    command.__name__ = command.__qualname__ = name
    command.__doc__ = f"{script.__doc__}\n\n{describe(script.Options)}"
    return command
