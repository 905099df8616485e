"""An adapter's file: what was trained, its settings, and which weights it was trained on."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from xihe.adapters import METHODS
from xihe.adapters.adapter import Adapter
from xihe.adapters.projections import plain_weights
from xihe.adapters.qlora import QLoRA
from xihe.base.console import advice, quoted
from xihe.base.errors import UserError
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM
from xihe.store.artifact import Artifact, Description, RoleFacts, check_name, warn_if_unfinished
from xihe.store.checkpoint import Checkpoint
from xihe.store.weights import (
    Fingerprint,
    is_intact,
    load_tensors,
    load_trained_weights,
    save_tensors,
    weights_fingerprint,
)

FORMAT_VERSION = 2  # version 1 has no source among its facts


@dataclass(frozen=True)
class NewAdapter(Artifact):
    """Where a run writes an adapter: out/lora/<name>-LoRA-<Adapter>.pth, and likewise."""

    header: dict[str, Any]

    @classmethod
    def on(cls, base: Checkpoint, adapter: Adapter, name: str, fingerprint: str) -> "NewAdapter":
        """`fingerprint` is that of the base's weights."""
        check_name(name)
        method = adapter.title.lower()
        header = {
            "format_version": FORMAT_VERSION,
            "method": method,
            "settings": {field.name: getattr(adapter, field.name) for field in fields(METHODS[method])},
            "base": {"name": base.name, "role": base.role, "fingerprint": fingerprint},
        }
        return cls(base.save_dir, base.name, f"{adapter.title}-{name}", header)

    @property
    def weights_path(self) -> Path:
        return self._adapter_path

    def write(self, path: Path, weights: dict[str, Tensor], description: Description) -> None:
        save_tensors(path, self.header | {"facts": vars(description.facts), "weights": weights})


class StoredAdapter:
    """An adapter file together with a base. It is read as a Checkpoint is."""

    def __init__(self, path: Path, save_dir: Path, name: str | None = None, role: str | None = None) -> None:
        """The base's `name` and `role` default to those that it was trained on."""
        if not path.is_file():
            raise UserError(f"{path} is not a file. Name an adapter's .pth file. import_model.py reads a peft folder")
        stored = load_tensors(path)
        try:
            if stored["format_version"] not in (1, FORMAT_VERSION):
                raise UserError(f"{path} has format {stored['format_version']}, which needs a newer Xihe")
            self.adapter = METHODS[stored["method"]](**stored["settings"])
            self.trained_on = Checkpoint(save_dir, stored["base"]["name"], stored["base"]["role"])
            self._fingerprint, self._weights = stored["base"]["fingerprint"], stored["weights"]
            self._facts = RoleFacts(**stored["facts"])
        except (KeyError, TypeError, IndexError):
            raise UserError(f"{path} is not a Xihe adapter. A role is named, and found in --save_dir") from None
        self.weights_path, self.label, self.save_dir = path, path.stem, save_dir
        self.run_dir = path.parent.parent / "runs" / path.stem
        self.base = Checkpoint(save_dir, name or self.trained_on.name, role or self.trained_on.role)
        self.name = self.base.name
        if not self.base.weights_path.exists():
            raise self._wrong_base()

    def facts(self) -> RoleFacts:
        return self._facts

    def is_pretrained(self) -> bool:
        return self.base.is_pretrained()

    def tokenizer(self) -> Tokenizer:
        return self.base.tokenizer()

    def load(self) -> XiheForCausalLM:
        """The base with the adapter attached."""
        warn_if_unfinished(self.label, self.run_dir)
        found, four_bit = Fingerprint(), isinstance(self.adapter, QLoRA)
        base = self.base.load(rope_theta=self._facts.rope_theta, four_bit=four_bit, fingerprint=found)
        if str(found) != self._fingerprint:
            raise self._wrong_base()
        model = self.adapter.apply(base, self.tokenizer())
        try:
            load_trained_weights(model, self._weights)
        except ValueError as error:
            raise UserError(f"{self.weights_path} does not fit its own settings: {error}") from None
        return model

    def merged(self, rope_theta: float | None = None) -> XiheForCausalLM:
        """An ordinary model that computes what the adapted one does."""
        self.adapter.check_mergeable()
        adapted = self.load()
        config = replace(adapted.config, rope_theta=rope_theta or adapted.config.rope_theta)
        return XiheForCausalLM.from_state_dict(config, plain_weights(adapted, merge=True))

    def _wrong_base(self) -> UserError:
        """Look for the right one: under its own name, then among the results that were replaced, newest first."""
        wanted = self.trained_on
        problem = f"{self.label} was trained on {wanted.label}, and cannot be used on {self.base.label}"
        if self.base == wanted:
            problem = f"{self.label} was trained on weights named {wanted.label} that {self.save_dir} no longer holds"
        for folder in [self.save_dir, *sorted((self.save_dir / "replaced").glob("*"), reverse=True)]:
            found = replace(wanted, save_dir=folder)
            if is_intact(found.weights_path) and weights_fingerprint(found.weights_path) == self._fingerprint:
                flags = ["--save_dir", folder, "--adapter_path", self.weights_path]  # the file knows its model and role
                use = advice(f" Name no role, and use: {' '.join(map(quoted, flags))}")
                return UserError(f"{problem}.\nIts base is {found.weights_path}.{use}")
        return UserError(
            f"{problem}.\nIts base is not in {self.save_dir} or {self.save_dir / 'replaced'} under that name. "
            "Name the --save_dir and the role that hold it, or train the adapter again"
        )
