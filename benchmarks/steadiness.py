"""Whether a run keeps to its forecast of memory, and keeps its speed beside another program."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.figures import OURS, Figure
from benchmarks.setting import Setting
from benchmarks.shapes import SHAPES
from benchmarks.steps import PLAIN, WARM_UP, write_document
from benchmarks.turns import in_turns

ONE_THREAD = (
    "import os, sys; os.environ['OMP_NUM_THREADS'] = '1'; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)


def memory(setting: Setting, folder: Path) -> list[Figure]:
    flags = SHAPES["4.6M"] | {"data_path": setting.text, "save_dir": folder, "max_steps": setting.long_steps}
    commands = {"--dry_run": setting.ours("pretrain", **flags, dry_run=True), OURS: setting.ours("pretrain", **flags)}
    runners = in_turns(commands)
    ((_, forecast),) = runners["--dry_run"].found(r"^Peak memory: ([\d.]+) GB")
    samples = {OURS: [runners[OURS].peak_bytes / 1e9], "--dry_run": [float(forecast)]}
    return [Figure(f"Peak memory of {setting.long_steps:,} updates, 4.6M", "GB", samples)]


def busy(setting: Setting, folder: Path) -> list[Figure]:
    turn, tokens = 5, setting.batch_size * setting.max_seq_len
    steps = turn * (WARM_UP + setting.samples)
    flags: dict[str, Any] = SHAPES["1.2M"] | {"data_path": write_document(folder, steps * tokens), "val_ratio": 0}
    flags |= {"batch_size": setting.batch_size, "max_seq_len": setting.max_seq_len, "dtype": "auto"}
    flags |= {"max_steps": steps, "log_interval": turn}
    commands = {OURS: setting.ours("pretrain", **flags, save_dir=folder / "ours") + PLAIN}
    commands["one thread"] = ["-c", ONE_THREAD, *setting.ours("pretrain", **flags, save_dir=folder / "one"), *PLAIN]
    if setting.baseline:
        commands["baseline"] = [str(setting.baseline / "pretrain.py"), *setting.flags(**flags, save_dir=folder / "old")]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            runners = in_turns(commands)
        finally:
            other.kill()
    rates = {who: [tokens / seconds for seconds in runner.step_seconds(WARM_UP)] for who, runner in runners.items()}
    return [Figure("Step beside one busy process, 1.2M", "tokens/s", rates)]
