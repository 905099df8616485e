"""The time of one pretraining update, and the time until the first."""

import random
from pathlib import Path
from statistics import median

from benchmarks.figures import OURS, Figure
from benchmarks.setting import Setting
from benchmarks.shapes import SHAPES, matmul_rate, random_words
from benchmarks.turns import in_turns
from xihe.base.devices import choose_device
from xihe.base.files import write_jsonl
from xihe.model import XiheConfig
from xihe.training.shapes import training_flops

WARM_UP = 3  # turns
PLAIN = ["--no-length_ramp", "--embedding_init", "random"]  # every update is on full samples, as the peer has them
FLOOR = "import torch; torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))]); print('step 1', flush=True)"


def write_document(folder: Path, tokens: int) -> Path:
    """One long document, so that samples are full and neither side has padding to save."""
    path = folder / "document.jsonl"
    write_jsonl(path, [{"text": random_words(random.Random(0), tokens)}])
    return path


def step(shape: str, setting: Setting, folder: Path) -> list[Figure]:
    device, tokens = choose_device(setting.device), setting.batch_size * setting.max_seq_len
    turn = 1 if device.type == "cpu" else 5  # queued GPU kernels go on after SIGSTOP, so take longer turns
    steps = turn * (WARM_UP + setting.samples)
    flags = SHAPES[shape] | {"data_path": write_document(folder, steps * tokens), "save_dir": folder, "val_ratio": 0}
    flags |= {"batch_size": setting.batch_size, "max_seq_len": setting.max_seq_len, "compile": setting.compile}
    flags |= {"max_steps": steps, "log_interval": turn, "save_interval": steps}
    rate = matmul_rate(device, setting.precision())
    commands = {OURS: setting.ours("pretrain", **flags, optimizer="adamw") + PLAIN}
    commands["transformers"] = setting.peer("pretrain", **flags)
    runners = in_turns(commands)
    rate = max(rate, matmul_rate(device, setting.precision()))
    figure = Figure(f"Step, {shape}", "tokens/s", {}, details={"matmul_flops": rate})
    for who, runner in runners.items():
        figure.samples[who] = [tokens / seconds for seconds in runner.step_seconds(WARM_UP)]
        achieved = median(figure.samples[who]) * training_flops(XiheConfig(**SHAPES[shape]), setting.max_seq_len)
        figure.notes[who] = f"{achieved / rate:.0%} of the matmul rate, {rate / 1e12:.3g} TFLOP/s"
        if setting.peak_tflops:
            figure.notes[who] += f"; {achieved / 1e12 / setting.peak_tflops:.0%} utilisation"
    return [figure]


def start(setting: Setting, folder: Path) -> list[Figure]:
    flags = SHAPES["tiny"] | {"data_path": write_document(folder, 4096), "save_dir": folder, "max_seq_len": 64}
    commands = {
        OURS: setting.ours("pretrain", **flags, max_steps=2, log_interval=1, dtype="auto"),
        "torch alone": ["-c", FLOOR],
    }
    _filled_the_cache, *rounds = (in_turns(commands) for _ in range(1 + setting.samples))
    samples = {who: [runners[who].steps()[0][0] for runners in rounds] for who in commands}
    later = median(samples[OURS]) - median(samples["torch alone"])
    notes = {OURS: f"{later:.2f} s later", "torch alone": "the floor: importing torch and making an optimizer"}
    return [Figure("Start to first update", "s", samples, notes)]
