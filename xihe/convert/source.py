"""The files of a model that is to be imported, from a folder or the Hugging Face hub, and where they came from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from xihe.base.errors import UserError
from xihe.base.files import read_json
from xihe.store.peft_metadata import base_fingerprint, check_weights, read_peft_metadata
from xihe.store.weights import load_tensors

ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "README.md"]
_MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@contextmanager
def opening(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UserError(f"{name}: no such folder (looked from {Path.cwd()})")
    try:
        yield
    except (ModuleNotFoundError, UserError):
        raise
    except Exception as error:  # each backend has its own kinds
        reason = " ".join(str(error).split())[:400]
        raise UserError(f"{name} cannot be loaded from a folder or the Hugging Face hub: {reason}") from None


def base_of(adapter: Path) -> str:
    """An export's adapter lies inside its base, wherever that has been moved to."""
    wanted, parent = read_peft_metadata(adapter).get("base_fingerprint"), adapter.resolve().parent
    if wanted and base_fingerprint(parent) == wanted:
        return str(parent)
    with opening(str(adapter)):
        return str(read_json(adapter / ADAPTER_CONFIG)["base_model_name_or_path"])


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with opening(name):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))


def _is_lfs_pointer(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs")


@dataclass(frozen=True)
class Source:
    """Of a hub model, the weights are fetched only when they are asked for, so that a refusal comes early."""

    folder: Path
    name: str  # the hub's, or the folder's own without its path
    revision: str | None = None  # the hub's commit
    on_hub: bool = False

    @classmethod
    def find(cls, typed: str, revision: str | None = None) -> "Source":
        path = Path(typed).expanduser()
        if path.is_file():
            raise UserError(f"{typed} is a file. Name the folder that holds config.json. GGUF cannot be imported")
        if not path.is_dir():
            folder = _download(typed, revision, _SMALL_FILES)
            return cls(folder, typed, folder.name, on_hub=True)
        if revision:
            raise UserError(f"--revision is for a hub name, but {typed} is a folder")
        path = path.resolve()
        if cached := re.search(r"models--([^/]+)--([^/]+)/snapshots/(\w+)$", path.as_posix()):
            return cls(path, f"{cached[1]}/{cached[2]}", cached[3])
        return cls(path, path.name)

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).exists() and not (self.folder / "config.json").exists()

    def read(self, file: str) -> Any:
        if not (self.folder / file).exists():
            raise UserError(f"{self.name} has no {file}")
        with opening(str(self.folder)):
            return read_json(self.folder / file)

    def chat_template(self) -> Any:
        if (file := self.folder / "chat_template.jinja").exists():
            return file.read_text(encoding="utf-8")
        has_settings = (self.folder / "tokenizer_config.json").exists()
        return self.read("tokenizer_config.json").get("chat_template") if has_settings else None

    def tensors(self) -> dict[str, Tensor]:
        """All of them, from one file or from shards, as they are stored."""
        check_weights(self.folder)
        stems = _ADAPTER_WEIGHTS if self.is_adapter else _MODEL_WEIGHTS
        for stem in stems:
            is_sharded = (self.folder / f"{stem}.index.json").exists()
            files = sorted(set(self.read(f"{stem}.index.json")["weight_map"].values())) if is_sharded else [stem]
            if self.on_hub:
                _download(self.name, self.revision, files)
            if is_sharded or (self.folder / stem).exists():
                if any(_is_lfs_pointer(self.folder / file) for file in files):
                    raise UserError(
                        f"{self.name} holds Git LFS pointers in the place of its weights. Run: git lfs pull"
                    )
                read = load_file if stem.endswith(".safetensors") else load_tensors
                with opening(str(self.folder)):
                    return {name: tensor for file in files for name, tensor in read(self.folder / file).items()}
        raise UserError(f"{self.name} has no {stems[0]}")

    def describe(self) -> dict[str, str | None]:
        """For model cards. A folder has no revision, so a hash of its weights stands for one."""
        from huggingface_hub import metadata_load

        metadata: dict[str, Any] = {}
        with suppress(Exception):  # no card, or one whose YAML is broken: the licence is then shown as not stated
            metadata = metadata_load(self.folder / "README.md") or {}
        licence = metadata.get("license_name") or metadata.get("license")
        revision = self.revision or f"sha256:{base_fingerprint(self.folder)}"
        return {"name": self.name, "revision": revision, "license": licence and str(licence)}
