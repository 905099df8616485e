"""An adapter's file: what was trained, its settings, and which weights it was trained on."""

import glob
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from xihe.adapters.adapter import Adapter
from xihe.adapters.bitfit import BitFit
from xihe.adapters.ia3 import IA3
from xihe.adapters.lora import LoRA
from xihe.adapters.prefix import PrefixTuning
from xihe.adapters.projections import plain_weights
from xihe.adapters.prompt import PromptTuning
from xihe.adapters.ptuning import PTuning
from xihe.adapters.qlora import QLoRA
from xihe.checkpoint import Checkpoint
from xihe.errors import UserError
from xihe.interfaces import LanguageModel
from xihe.result import BEST, Description, Result, RoleFacts, check_name, load_tensors, save_tensors, say_if_unfinished
from xihe.tokenizer import Tokenizer
from xihe.weights import load_trained_weights, weights_fingerprint

FORMAT_VERSION = 1
Build = Callable[[dict[str, Any], dict[str, Any]], LanguageModel]  # from a config and weights
Method = Literal["lora", "qlora", "bitfit", "ia3", "prompt", "ptuning", "prefix"]
_KINDS: list[type[Adapter]] = [LoRA, QLoRA, BitFit, IA3, PromptTuning, PTuning, PrefixTuning]
METHODS = {kind.title.lower(): kind for kind in _KINDS}


@dataclass(frozen=True)
class NewAdapter(Result):
    """Where a run writes an adapter: out/lora/<name>-LoRA-<Adapter>.pth, and likewise."""

    header: dict[str, Any]

    @classmethod
    def on(cls, base: Checkpoint, base_model: LanguageModel, adapter: Adapter, name: str) -> "NewAdapter":
        check_name(name)
        method = adapter.title.lower()
        header = {
            "format_version": FORMAT_VERSION,
            "method": method,
            "settings": {field.name: getattr(adapter, field.name) for field in fields(METHODS[method])},
            "base": {"name": base.name, "role": base.role, "fingerprint": weights_fingerprint(base_model.state_dict())},
        }
        return cls(base.save_dir, base.name, f"{adapter.title}-{name}", header)

    @property
    def weights_path(self) -> Path:
        return self._adapter_path

    def write(self, path: Path, weights: dict[str, Tensor], description: Description) -> None:
        save_tensors(path, self.header | {"facts": vars(description.facts), "weights": weights})


def adapters_of(save_dir: Path, model_name: str, method: str) -> dict[str, Path]:
    """By --adapter_name."""
    start = f"{model_name}-{METHODS[method].title}-"
    paths = sorted((save_dir / method).glob(f"{glob.escape(start)}*.pth"))
    return {path.stem.removeprefix(start): path for path in paths}


def find_adapter(save_dir: Path, model_name: str, method: Method, name: str | None) -> Path:
    paths = adapters_of(save_dir, model_name, method)
    if not paths:
        raise UserError(f"{save_dir / method} holds no adapter for {model_name}. Train one with {method}_sft.py")
    last = [name for name in paths if not name.endswith(BEST)]
    if name not in paths and (name or len(last) != 1):
        problem = f"has no {method} adapter named {name}" if name else f"has several {method} adapters"
        raise UserError(f"{model_name} {problem}. Choose with --adapter_name: {', '.join(sorted(paths))}")
    return paths[name or last[0]]


class StoredAdapter:
    """An adapter file together with a base. It is read as a Checkpoint is."""

    def __init__(self, path: Path, save_dir: Path, name: str | None = None, role: str | None = None) -> None:
        """The base's `name` and `role` default to those that it was trained on."""
        if not path.is_file():
            raise UserError(f"{path} is not a file. Name an adapter's .pth file; a peft folder needs --model_path")
        stored = load_tensors(path)
        try:
            if stored["format_version"] != FORMAT_VERSION:
                raise UserError(f"{path} has format {stored['format_version']}, which needs a newer Xihe")
            self.adapter = METHODS[stored["method"]](**stored["settings"])
            self.trained_on = Checkpoint(save_dir, stored["base"]["name"], stored["base"]["role"])
            self._fingerprint, self._weights = stored["base"]["fingerprint"], stored["weights"]
            self._facts = RoleFacts(**stored["facts"])
        except (KeyError, TypeError, IndexError):
            raise UserError(f"{path} is not a Xihe adapter. A role is named, and found in --save_dir") from None
        self.path, self.label, self.save_dir = path, path.stem, save_dir
        self.run_dir = path.parent.parent / "runs" / path.stem
        self.base = Checkpoint(save_dir, name or self.trained_on.name, role or self.trained_on.role)
        if not self.base.weights_path.exists():
            raise self._wrong_base()

    def facts(self) -> RoleFacts:
        return self._facts

    def tokenizer(self) -> Tokenizer:
        return self.base.tokenizer()

    def load(self, build: Build) -> LanguageModel:
        """The base with the adapter attached."""
        say_if_unfinished(self.label, self.run_dir)
        base = self.base.load(build, rope_theta=self._facts.rope_theta)
        if not self._is_base(base.state_dict()):
            raise self._wrong_base()
        model = self.adapter.apply(base, self.tokenizer())
        try:
            load_trained_weights(model, self._weights)
        except ValueError as error:
            raise UserError(f"{self.path} does not fit its own settings: {error}") from None
        return model

    def merged(self, build: Build) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config and weights of an ordinary model that computes what the adapted one does."""
        self.adapter.check_mergeable()
        adapted = self.load(build)
        return vars(adapted.config), plain_weights(adapted, merge=True)

    def _is_base(self, weights: dict[str, Tensor]) -> bool:
        return weights_fingerprint(weights) == self._fingerprint

    def _wrong_base(self) -> UserError:
        """Look for the right one: under its own name, then among the results that were replaced, newest first."""
        wanted = self.trained_on
        problem = f"{self.label} was trained on {wanted.label}, and cannot be used on {self.base.label}"
        if self.base == wanted:
            problem = f"{self.label} was trained on weights named {wanted.label} that {self.save_dir} no longer holds"
        for folder in [self.save_dir, *sorted((self.save_dir / "replaced").glob("*"), reverse=True)]:
            found = replace(wanted, save_dir=folder)
            if found.weights_path.exists() and self._is_base(load_tensors(found.weights_path)):
                flags = ["--save_dir", folder, "--adapter_path", self.path]  # the file knows its model and role
                advice = f"Name no role, and use: {shlex.join(map(str, flags))}"
                return UserError(f"{problem}.\nIts base is {found.weights_path}. {advice}")
        return UserError(
            f"{problem}.\nIts base is not in {self.save_dir} or {self.save_dir / 'replaced'} under that name. "
            "Name the --save_dir and --role that hold it, or train the adapter again"
        )
