"""The `xihe` command: `xihe NAME ...` is `python NAME.py ...`, from any folder."""

import ast
import os
import signal
import subprocess
import sys

from xihe import ROOT, __version__

COMMANDS = (
    "quickstart",
    "prepare_text",
    "check_data",
    "train_tokenizer",
    "prepare_hf",
    "gene",
    "prepare_md_qa",
    "prepare_identity",
    "pretrain",
    "cpt",
    "full_sft",
    "lora_sft",
    "qlora_sft",
    "bitfit_sft",
    "ia3_sft",
    "prompt_sft",
    "ptuning_sft",
    "prefix_sft",
    "peft_sft",
    "distill_generate",
    "distillation",
    "dpo",
    "trl_dpo",
    "chat",
    "eval_model",
    "convert_model",
    "serve",
)


def overview() -> str:
    lines = ["usage: xihe COMMAND [flags]    (xihe COMMAND --help lists the flags)", ""]
    for name in COMMANDS:
        docstring = ast.get_docstring(ast.parse((ROOT / f"{name}.py").read_bytes())) or ""
        lines.append(f"  {name:<18}{docstring.splitlines()[0]}")
    return "\n".join(lines)


def main() -> None:
    name, *flags = sys.argv[1:] or ["--help"]
    if name in ("--help", "-h", "--version"):
        print(f"xihe {__version__}" if name == "--version" else overview())
        return
    script = name.removesuffix(".py").replace("-", "_")
    if script not in COMMANDS:
        sys.exit(f"error: there is no command {name!r}\n{overview()}")
    # Started as a script, it finds model.py and dataset.py beside it, unless PYTHONSAFEPATH forbids that.
    command = [sys.executable, str(ROOT / f"{script}.py"), *flags]
    os.environ.pop("PYTHONSAFEPATH", None)
    if sys.platform == "win32":  # exec would return to the shell at once. Ctrl-C reaches the child by itself.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


if __name__ == "__main__":
    main()
