"""Where a Hugging Face route leaves its result: a folder in that library's own format."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.utils import cached_file, has_file

from xihe.base.files import read_json, sync_folder, write_json, write_text
from xihe.store.artifact import BEST, Artifact
from xihe.store.peft_metadata import base_fingerprint, write_peft_metadata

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

    def _save(self, path: Path, pattern: str, metadata: dict[str, Any], **settings: Any) -> None:
        self.model.save_pretrained(path, **settings)
        for unwanted in set(path.iterdir()) - set(path.glob(pattern)):
            unwanted.unlink()
        for file in path.iterdir():
            file.chmod(path.stat().st_mode & 0o666)  # safetensors writes for its owner only
        sync_folder(path)
        write_peft_metadata(path, metadata | {"fingerprint": base_fingerprint(path)})


class PeftFolder(_Folder):
    """out/peft/<model>-PEFT-<name>/"""

    def write(self, path: Path, weights: dict[str, Tensor], description: dict[str, Any]) -> None:
        self._save(path, "adapter_*", description, save_embedding_layers=False)


@dataclass(frozen=True)
class ModelFolder(_Folder):
    """out/trl/<model>-TRL-<name>/: new weights among the source's own files, so that it loads wherever that did."""

    source: str

    @cached_property
    def _companions(self) -> dict[str, str]:
        """Fetched once, since asking the hub at each save could fail."""
        names = ["config.json", *(name for name in _COMPANIONS if has_file(self.source, name))]
        return {name: Path(cached_file(self.source, name)).read_text(encoding="utf-8") for name in names}

    def write(self, path: Path, weights: dict[str, Tensor], description: dict[str, Any]) -> None:
        self._save(path, "model*.safetensors*", {})
        for name, text in self._companions.items():
            write_text(path / name, text)
        config = read_json(path / "config.json")
        config.pop("dtype", None)
        write_json(path / "config.json", config | {"torch_dtype": "float32"})  # or loading would round them
