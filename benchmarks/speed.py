"""Xihe against transformers, trl and llama.cpp, on the same shapes, tokens and threads. Leave the machine idle.

The comparisons are step, step_106m, step_moe, chats, chats_lora, chats_qlora, sft, dpo, tune_lora, tune_full,
tune_lora_system, tune_full_system, grpo, memory, busy, decode, sampling, serve, start and time_to_loss.
docs/performance.md has the method.
"""

import json
import os
import signal
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.chats import fine_tune
from benchmarks.decoding import decode, sampling, serve
from benchmarks.epochs import dpo, sft
from benchmarks.figures import HEADER, Figure
from benchmarks.pretrained import tune
from benchmarks.rollouts import grpo
from benchmarks.setting import Setting
from benchmarks.steadiness import busy, memory
from benchmarks.steps import start, step
from benchmarks.time_to_loss import time_to_loss
from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import choose_device, device_name
from xihe.base.errors import UserError
from xihe.base.files import write_json
from xihe.data.records import Kind
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import load_data
from xihe.objectives.dpo import PAIR_LENGTH

COMPARISONS: dict[str, Callable[[Setting, Path], list[Figure]]] = {
    "step": partial(step, "4.6M"),
    "step_106m": partial(step, "106M"),
    "step_moe": partial(step, "147M-MoE"),
    "chats": partial(fine_tune, "full_sft", "106M"),
    "chats_lora": partial(fine_tune, "lora_sft", "Qwen3-0.6B"),
    "chats_qlora": partial(fine_tune, "qlora_sft", "Qwen3-0.6B"),
    "sft": sft,
    "dpo": dpo,
    "tune_lora": partial(tune, "lora_sft", False),
    "tune_full": partial(tune, "full_sft", False),
    "tune_lora_system": partial(tune, "lora_sft", True),
    "tune_full_system": partial(tune, "full_sft", True),
    "grpo": grpo,
    "memory": memory,
    "busy": busy,
    "decode": decode,
    "sampling": sampling,
    "serve": serve,
    "start": start,
    "time_to_loss": time_to_loss,
}
DATA: dict[str, tuple[str, Kind | None]] = {  # None: the comparison reads the file itself
    **{name: ("table", None) for name in COMPARISONS if name.startswith("tune")},
    "memory": ("text", "text"),
    "sft": ("chats", "chat"),
    "dpo": ("pairs", "pair"),
    "time_to_loss": ("text", "text"),
}


def chosen(setting: Setting) -> list[str]:
    without_data = [name for name, (flag, _) in DATA.items() if not getattr(setting, flag)]
    usual = [name for name in COMPARISONS if name not in without_data and not name.startswith("chats")]  # a GPU's work
    names = setting.only.split(",") if setting.only else usual
    for name in names:
        if name not in COMPARISONS:
            raise UserError(f"there is no comparison {name!r}. Choose among {','.join(COMPARISONS)}")
        if name in without_data:
            raise UserError(f"{name} needs data. Give --{DATA[name][0]}")
        flag, kind = DATA.get(name, ("", None))
        if kind:  # so that a bad file is found now, and no timed run has to tokenize
            load_data(getattr(setting, flag), Tokenizer.load(), PAIR_LENGTH if kind == "pair" else 512, kind)
    for name in [] if setting.only else without_data:
        log(f"Leaving out {name}, which needs --{DATA[name][0]}")
    return names


def main(setting: Setting) -> None:
    if os.name != "posix":
        raise UserError("the sides take turns through SIGSTOP, which Windows lacks. Use WSL")
    names = chosen(setting)
    for library in ["accelerate", *["trl"] * any(name.startswith(("sft", "dpo", "tune", "grpo")) for name in names)]:
        if not find_spec(library):
            raise ModuleNotFoundError(name=library)
    machine = {"device": device_name(choose_device(setting.device)), "training precision": str(setting.precision())[6:]}
    machine |= {name: version(name) for name in ("torch", "transformers", "trl") if find_spec(name)}
    results: list[dict[str, object]] = []
    if not setting.json:
        print(", ".join(f"{name} {value}" for name, value in machine.items()), HEADER, sep="\n\n", flush=True)
    for name in names:
        log(f"Running {name}")
        with TemporaryDirectory() as folder:
            figures = COMPARISONS[name](setting, Path(folder))
        results += [figure.as_json() for figure in figures]
        write_json(setting.output_path / "speed.json", machine | {"results": results})  # now, in case the next fails
        if not setting.json:
            print(*(figure.as_rows() for figure in figures), sep="\n", flush=True)
    if setting.json:
        print(json.dumps(machine | {"results": results}))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no stopped process is left behind
    run(main, Setting)
