"""Whole runs of SFT and DPO on the 4.6M shape, against trl. Xihe keeps its default flags, Muon among them."""

from pathlib import Path
from typing import Any

from benchmarks.figures import OURS, Figure
from benchmarks.setting import Setting
from benchmarks.shapes import SHAPES, store_random_model
from benchmarks.turns import Runner, in_turns
from xihe.base.devices import choose_device
from xihe.model import XiheConfig

FLAGS: dict[str, Any] = {"init_from": "Instruct", "save_as": "Tuned", "val_ratio": 0, "log_interval": 1}


def _training_seconds(runner: Runner) -> float:
    """From the data being ready to the last update. So start-up is left out, and DPO's reference pass is in."""
    return runner.steps()[-1][0] - runner.found("^(Data):")[0][0]


def _compare(work: str, commands: dict[str, list[str]], setting: Setting, folder: Path) -> list[Figure]:
    store_random_model(XiheConfig(**SHAPES["4.6M"]), folder)
    runs: dict[str, list[Runner]] = {who: [] for who in commands}
    for number in range(setting.repeats):  # with an empty cache, or Xihe would reuse DPO's reference scores
        for who, runner in in_turns(commands, XIHE_CACHE_DIR=str(folder / f"cache-{number}")).items():
            runs[who].append(runner)
    seconds = {who: [_training_seconds(runner) for runner in runs[who]] for who in runs}
    memory = {who: [runner.peak_bytes / 1e6 for runner in runs[who]] for who in runs}
    updates = {who: f"{runs[who][0].steps()[-1][1]} updates" for who in runs}
    known = choose_device(setting.device).type == "cpu" and all(memory[OURS])
    return [Figure(work, "s", seconds, updates), *[Figure(f"{work}, peak memory", "MB", memory)] * known]


def sft(setting: Setting, folder: Path) -> list[Figure]:
    flags = FLAGS | {"data_path": setting.chats, "save_dir": folder}
    commands = {
        OURS: setting.ours("full_sft", **flags),
        "trl": setting.peer("full_sft", **flags),
    }
    return _compare("SFT epoch", commands, setting, folder)


def dpo(setting: Setting, folder: Path) -> list[Figure]:
    flags = FLAGS | {"data_path": setting.pairs, "save_dir": folder, "epochs": 3}
    commands = {OURS: setting.ours("dpo", **flags), "trl": setting.peer("dpo", **flags)}
    return _compare("Three DPO epochs", commands, setting, folder)
