"""Where a Hugging Face route leaves its result: out/peft/<model>-PEFT-<name>/, in peft's own format."""

import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from xihe.files import atomic_write, write_json
from xihe.hf.models import NOTES, NOTES_VERSION
from xihe.result import BEST, Result


def short_name(model_path: str) -> str:
    return re.sub(r"[^\w.-]", "_", Path(model_path).resolve().name).lstrip(".-")[:64] or "model"


@dataclass(frozen=True)
class PeftFolder(Result):
    model: Any

    @property
    def weights_path(self) -> Path:
        return self._adapter_path.with_name(self.label)

    @property
    def best_path(self) -> Path:
        return self.weights_path.with_name(self.label + BEST)

    def write(self, path: Path, weights: dict[str, Tensor], description: dict[str, Any]) -> None:
        write_json(path / NOTES, {"format_version": NOTES_VERSION, **description})
        with TemporaryDirectory(dir=self.run_dir) as draft:  # peft would write in place, where a kill leaves half
            self.model.save_pretrained(draft, save_embedding_layers=False)
            for source in sorted(Path(draft).glob("adapter_*"), reverse=True):  # the config last: it marks an adapter
                with atomic_write(path / source.name) as file:
                    file.write(source.read_bytes())
