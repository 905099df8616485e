"""One greedy stream from the 106M shape in fp32. Reading the short prompt is part of the time."""

import json
import shutil
import subprocess
from pathlib import Path

import torch

from benchmarks.decoder import NEW_TOKENS
from benchmarks.figures import OURS, Figure
from benchmarks.setting import Setting
from benchmarks.shapes import SHAPES, store_random_model
from benchmarks.turns import in_turns
from xihe import ROOT
from xihe.base.devices import choose_device
from xihe.model import XiheConfig


def llama_cpp_rates(folder: Path, samples: int) -> list[float]:
    """By llama.cpp's own benchmark, on our f32 export. It reads no prompt and picks no tokens."""
    export = ["--save_dir", folder, "--shell", "gguf", "--output_path", folder / "gguf"]
    in_turns({"export": [ROOT / "convert_model.py", *export]})
    flags = ["-m", next(folder.glob("gguf/*.gguf")), "-p", 0, "-n", NEW_TOKENS, "-r", samples, "-o", "json"]
    command = ["llama-bench", *map(str, flags), "-t", str(torch.get_num_threads())]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["samples_ts"]


def decode(setting: Setting, folder: Path) -> list[Figure]:
    store_random_model(XiheConfig(**SHAPES["106M"]), folder)
    command = ["-m", "benchmarks.decoder", "--save_dir", folder, "--device", setting.device]
    command += ["--answers", 1 + setting.samples]
    runners = in_turns({OURS: command, "transformers": [*command, "--peer"]})
    rates = {who: [NEW_TOKENS / seconds for seconds in runner.step_seconds(1)] for who, runner in runners.items()}
    answers = {tokens for runner in runners.values() for _, tokens in runner.found(r"tokens (\[.*)")}
    if shutil.which("llama-bench") and choose_device(setting.device).type == "cpu":
        rates["llama.cpp"] = llama_cpp_rates(folder, setting.samples)
    agreement = "the same tokens as Xihe's" if len(answers) == 1 else "other tokens than Xihe's"
    return [Figure("Decoding, 106M", "tokens/s", rates, {"transformers": agreement})]
