"""Updates of GRPO with a LoRA on a pretrained model, against trl."""

from pathlib import Path
from typing import Any

from benchmarks.figures import OURS, Figure
from benchmarks.setting import Setting
from benchmarks.turns import in_turns
from xihe import ROOT

# No group ties under this reward, so Xihe too trains on all its answers. At so low a rate, their lengths stay alike.
REWARD, RATE = "def short(completions, **_):\n    return [-len(text) for text in completions]\n", 1e-9


def grpo(setting: Setting, folder: Path) -> list[Figure]:
    in_turns({"import": [ROOT / "import_model.py", "--model_path", setting.model_path, "--save_dir", folder]})
    in_turns({"questions": ["-m", "benchmarks.word_problems", "--output_path", folder]})
    (folder / "reward.py").write_text(REWARD, encoding="utf-8")
    flags: dict[str, Any] = {"data_path": folder / "problems_train.jsonl", "save_dir": folder, "val_ratio": 0}
    flags |= {"reward": f"{folder / 'reward.py'}:short", "learning_rate": RATE, "log_interval": 1}
    flags |= {"max_steps": 1 + setting.repeats}
    runners = in_turns({OURS: setting.ours("grpo", **flags), "trl": setting.peer("grpo", **flags)})
    seconds = {who: runner.step_seconds(1) for who, runner in runners.items()}
    notes = {who: f"{runner.peak_bytes / 1e9:.2f} GB" for who, runner in runners.items()}
    return [Figure(f"GRPO, {Path(setting.model_path).name}, 8 x 8 answers", "s", seconds, notes)]
