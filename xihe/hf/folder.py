"""Where a Hugging Face route leaves its result: a folder in that library's own format."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor
from transformers.utils import cached_file, has_file

from xihe.base.files import atomic_write, read_json, write_json, write_text
from xihe.store.artifact import BEST, Artifact
from xihe.store.peft_metadata import write_peft_metadata

_COMPANIONS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


@dataclass(frozen=True)
class _Folder(Artifact):
    model: Any

    @property
    def weights_path(self) -> Path:
        return self._adapter_path.with_name(self.label)

    @property
    def best_path(self) -> Path:
        return self.weights_path.with_name(self.label + BEST)

    def _save(self, path: Path, pattern: str, **settings: Any) -> None:
        with TemporaryDirectory(dir=self.run_dir) as draft:  # written in place, a kill could leave half a file
            self.model.save_pretrained(draft, **settings)
            for source in sorted(Path(draft).glob(pattern), reverse=True):  # weights before their config or index
                with atomic_write(path / source.name) as file, source.open("rb") as saved:
                    shutil.copyfileobj(saved, file)


class PeftFolder(_Folder):
    """out/peft/<model>-PEFT-<name>/"""

    def write(self, path: Path, weights: dict[str, Tensor], description: dict[str, Any]) -> None:
        write_peft_metadata(path, description)
        self._save(path, "adapter_*", save_embedding_layers=False)


@dataclass(frozen=True)
class ModelFolder(_Folder):
    """out/trl/<model>-TRL-<name>/: new weights among the source's own files, so that it loads wherever that did."""

    source: str

    def write(self, path: Path, weights: dict[str, Tensor], description: dict[str, Any]) -> None:
        self._save(path, "model*.safetensors*")
        if not (path / "config.json").exists():
            for name in _COMPANIONS:
                if has_file(self.source, name):
                    write_text(path / name, Path(cached_file(self.source, name)).read_text(encoding="utf-8"))
            config = read_json(Path(cached_file(self.source, "config.json")))
            config.pop("dtype", None)
            write_json(path / "config.json", config | {"torch_dtype": "float32"})  # or loading would round them
