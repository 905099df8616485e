"""Generated tokens a second, with the time for reading the prompts included."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.figures import OURS, Figure
from benchmarks.setting import Setting
from benchmarks.shapes import SHAPES, store_random_model
from benchmarks.turns import in_turns
from xihe import ROOT
from xihe.base.devices import choose_device
from xihe.base.errors import UserError
from xihe.inference.products import Precision
from xihe.model import XiheConfig
from xihe.serving.options import KEY_VARIABLE

Sides = dict[str, list[object]]  # the flags of benchmarks.decoder
BENCH = "llama-batched-bench"
CONFIG = XiheConfig(**SHAPES["106M"])


def _compare(work: str, sides: Sides, streams: int, setting: Setting, folder: Path) -> Figure:
    command = ["-m", "benchmarks.decoder", "--save_dir", folder, "--device", setting.device, "--streams", streams]
    command += ["--turns", 1 + setting.samples, "--prompt_tokens", setting.prompt_tokens]
    runners = in_turns({who: [*command, *flags] for who, flags in sides.items()})
    rates = {who: [float(rate) for _, rate in runner.found(r"rate (\S+)")[1:]] for who, runner in runners.items()}
    return Figure(f"{work}, {streams} stream{'s' * (streams > 1)}", "tokens/s", rates)


def _llama_cpp_sides(folder: Path, builds: list[str]) -> Sides:
    in_turns(
        {"export": [ROOT / "convert_model.py", "--save_dir", folder, "--shell", "gguf", "--output_path", folder / "g"]}
    )
    (exported,) = folder.glob("g/*.gguf")
    files = {kind: folder / f"{kind}.gguf" for kind in ("f32", "f16", "bf16", "q8_0")}
    for kind, path in files.items():
        subprocess.run(["llama-quantize", exported, path, kind], capture_output=True, check=True)
    programs = {"llama.cpp": BENCH} | {f"llama.cpp ({Path(one).name})": str(Path(one, BENCH)) for one in builds}
    return {
        f"{who} {kind}": ["--gguf", path, "--program", program]
        for who, program in programs.items()
        for kind, path in files.items()
    }


def decode(setting: Setting, folder: Path) -> list[Figure]:
    store_random_model(CONFIG, folder)
    device = choose_device(setting.device)
    default = str(Precision.choose("auto", device, CONFIG.hidden_size))
    sides: Sides = {OURS: []}
    sides |= {
        f"{OURS} {name}": ["--dtype", name]
        for name in ["float32", *["int8"] * (device.type == "cpu")]
        if name != default
    }
    sides |= {f"transformers {name}": ["--peer", "--dtype", name] for name in ("float32", default)}
    if device.type == "cpu" and shutil.which(BENCH):
        sides |= _llama_cpp_sides(folder, setting.llama_cpp_builds or [])
    figures = [_compare("Decoding, 106M", sides, streams, setting, folder) for streams in (1, 32)]
    for figure in figures:
        figure.notes[OURS] = default
    return figures


def sampling(setting: Setting, folder: Path) -> list[Figure]:
    """The default temperature and top-p against greedy decoding, on a real model with a large vocabulary."""
    in_turns({"import": [ROOT / "import_model.py", "--model_path", setting.model_path, "--save_dir", folder]})
    sides: Sides = {OURS: ["--temperature", 0.7], f"{OURS}, greedy": []}
    return [_compare(f"Sampling, {Path(setting.model_path).name}", sides, 32, setting, folder)]


@contextmanager
def _serving(folder: Path, device: str) -> Iterator[str]:
    """In a process of its own, as a user runs it. Yields its host and port."""
    command = [sys.executable, str(ROOT / "serve.py"), "--save_dir", str(folder), "--port", "0", "--device", device]
    with subprocess.Popen(command, env=os.environ | {KEY_VARIABLE: ""}, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (url := process.stdout and process.stdout.readline().strip()):
                raise UserError("serve.py failed")
            yield url.removeprefix("http://")
        finally:
            process.terminate()


def serve(setting: Setting, folder: Path) -> list[Figure]:
    """The clients run on the same cores as the server."""
    store_random_model(CONFIG, folder)
    with _serving(folder, setting.device) as address:
        sides: Sides = {OURS: ["--address", address], f"{OURS}, streamed": ["--address", address, "--stream"]}
        return [_compare("Over HTTP, 106M", sides | {"the engine alone": []}, n, setting, folder) for n in (1, 32)]
