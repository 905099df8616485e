"""TensorBoard and Weights & Biases. Each gets the lines of metrics.jsonl, and gets each step once."""

import os
import secrets
import shutil
from pathlib import Path
from typing import Any, Literal

from xihe.base.errors import UserError
from xihe.base.files import read_json, write_json

TrackerName = Literal["tensorboard", "wandb"]  # also the packages' names
STATE_VERSION = 1


class TensorBoard:
    """Its files are written anew from the record, so steps that a resumed run repeats are not there twice."""

    def __init__(self, run_dir: Path, settings: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(run_dir / "tensorboard", ignore_errors=True)
        self.writer = SummaryWriter(run_dir / "tensorboard", purge_step=0, flush_secs=10)  # an open board forgets too

    def add(self, row: dict[str, Any]) -> None:
        for name in row.keys() - {"step"}:
            self.writer.add_scalar(name, row[name], row["step"])

    def close(self, status: str) -> None:
        self.writer.close()


class WandB:
    """What was sent cannot be taken back. A resumed run repeats those steps exactly, so it does not send them."""

    def __init__(self, run_dir: Path, settings: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.path = run_dir / "wandb.json"
        new: dict[str, Any] = {"format_version": STATE_VERSION, "id": secrets.token_hex(8), "step": 0}
        self.state = read_json(self.path) if self.path.exists() else new
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "xihe"),
                name=run_dir.name,
                id=self.state["id"],
                resume="allow",
                dir=run_dir,
                config={name.removeprefix("--"): value for name, value in settings.items()},
                settings=wandb.Settings(console="off"),  # or it would upload the log, and garble the progress bar
            )
        except wandb.Error as error:
            raise UserError(f"wandb did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from None

    def add(self, row: dict[str, Any]) -> None:
        if row["step"] > self.state["step"]:
            self.run.log({name: value for name, value in row.items() if name != "step"}, step=row["step"], commit=True)
            self.state["step"] = row["step"]
            write_json(self.path, self.state)

    def close(self, status: str) -> None:
        self.run.finish(exit_code=int(status == "failed"))


TRACKERS: dict[TrackerName, type[TensorBoard | WandB]] = {"tensorboard": TensorBoard, "wandb": WandB}
