"""A saved role of a model: its weights, and the config and tokenizer that it shares with the other roles."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

from xihe.adapters.qlora import quantized_model
from xihe.base.errors import UserError
from xihe.base.files import Drafts, read_json, write_json, write_text
from xihe.data.tokenizer import ChatFormat, Tokenizer
from xihe.model import XiheConfig, XiheForCausalLM
from xihe.store.artifact import BEST, Artifact, Description, RoleFacts, warn_if_unfinished
from xihe.store.weights import Fingerprint, is_intact, map_tensors, save_tensors, stream_tensors, weights_fingerprint

FORMAT_VERSION = 2  # version 1 lacks the chat format, the source and some config fields, whose defaults stand for it
_CONFIG = "-config.json"


def model_names(save_dir: Path) -> list[str]:
    return sorted(path.name.removesuffix(_CONFIG) for path in save_dir.glob(f"*{_CONFIG}"))


def owner_of(label: str, names: list[str]) -> str | None:
    """Xihe-5M-MoE-Base belongs to Xihe-5M-MoE, if there is one; it is not Xihe-5M's role "MoE-Base"."""
    return max((name for name in names if label.removesuffix(BEST).startswith(f"{name}-")), key=len, default=None)


class _Stored(NamedTuple):
    config: XiheConfig
    chat_format: ChatFormat | None
    roles: dict[str, RoleFacts]


def _without_yarn(config: XiheConfig) -> XiheConfig:
    """YaRN belongs to a role, and not to the whole model."""
    return replace(config, rope_scaling=None) if config.yarn else config


def _shape(config: XiheConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """What all of a model's roles have in common."""
    return vars(_without_yarn(config)) | {"dropout": None, "rope_theta": None, "tokenizer": tokenizer.fingerprint}


def _for_compute(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy. Matrices go to `dtype`, as autocast would round them anyway. Embeddings are never rounded."""
    if tensor.ndim == 1 or dtype == torch.float32:
        return tensor.to(torch.float32, copy=True)
    return tensor.to(tensor.dtype if name == "embed_tokens.weight" else dtype, copy=True)


@dataclass(frozen=True)
class Checkpoint(Artifact):
    @property
    def config_path(self) -> Path:
        return self.save_dir / f"{self.name}{_CONFIG}"

    @property
    def tokenizer_path(self) -> Path:
        return self.save_dir / f"{self.name}-tokenizer.json"

    @property
    def weights_path(self) -> Path:
        return self._role_path

    def as_role(self, role: str) -> "Checkpoint":
        return replace(self, role=role)

    def is_rewritten_by(self, other: Artifact) -> bool:
        return self.role.removesuffix(BEST) == other.role

    # Reading

    def _is_own_role(self) -> bool:
        return owner_of(self.label, [self.name, *model_names(self.save_dir)]) == self.name

    def roles(self) -> list[str]:
        files = self.save_dir.glob(f"{glob.escape(self.name)}-*.pth")
        roles = sorted(path.stem.removeprefix(f"{self.name}-") for path in files)
        return [role for role in roles if self.as_role(role)._is_own_role()]

    def _stored(self) -> _Stored:
        try:
            shape = read_json(self.config_path)
            if (version := shape.pop("format_version")) not in (1, FORMAT_VERSION):
                raise UserError(f"{self.config_path} has format {version}, which needs a newer Xihe")
            roles = {role: RoleFacts(**facts) for role, facts in shape.pop("roles").items()}
            chat_format = shape.pop("chat_format", None)
            return _Stored(XiheConfig(**shape), chat_format and ChatFormat(**chat_format), roles)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self.config_path} is damaged, or is not a Xihe config ({error!r})") from None

    def facts(self) -> RoleFacts:
        roles = self._stored().roles
        if (role := self.role.removesuffix(BEST)) not in roles:
            raise UserError(
                f"{self.config_path} does not describe {role}. If you copied or renamed the weights, copy their "
                f'entry under "roles" too'
            )
        return roles[role]

    def config(self) -> XiheConfig:
        shape, facts = self._stored().config, self.facts()
        return replace(shape, rope_theta=facts.rope_theta, rope_scaling=facts.yarn or shape.rope_scaling)

    def is_pretrained(self) -> bool:
        """Whether it descends from someone else's model, and not from pretrain.py."""
        return self._stored().chat_format is not None

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.tokenizer_path, self._stored().chat_format)

    def stored_dtype(self) -> str:
        dtypes = {str(tensor.dtype).removeprefix("torch.") for tensor in map_tensors(self.weights_path).values()}
        return dtypes.pop() if len(dtypes) == 1 else "float32"

    def load(
        self,
        dropout: float = 0.0,
        rope_theta: float | None = None,
        dtype: torch.dtype = torch.float32,
        four_bit: bool = False,
        fingerprint: Fingerprint | None = None,
    ) -> XiheForCausalLM:
        """The model, on the CPU and in eval mode. `rope_theta` defaults to the one that it was trained with.

        A model that stays frozen may take the `dtype` that it will compute in, or have `four_bit` projections.
        A `fingerprint` is given the stored weights as they pass.
        """
        warn_if_unfinished(self.label, self.run_dir)
        config = replace(self.config(), dropout=dropout, rope_theta=rope_theta or self.facts().rope_theta)
        tensors = (
            (name, tensor if four_bit and name.endswith("_proj.weight") else _for_compute(name, tensor, dtype))
            for name, tensor in stream_tensors(self.weights_path, fingerprint)
        )
        try:
            if four_bit:
                return quantized_model(config, tensors)
            return XiheForCausalLM.from_state_dict(config, dict(tensors))
        except (RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"{self.weights_path} does not fit {self.config_path}: {reason}") from None

    # Writing

    def _name_is_reserved(self) -> bool:
        return super()._name_is_reserved() or not self._is_own_role()

    def _stored_shape(self) -> dict[str, Any] | None:
        return _shape(self._stored().config, self.tokenizer()) if self.config_path.exists() else None

    def _is_another_model(self, description: Description) -> bool:
        return self._stored_shape() not in (None, _shape(description.config, description.tokenizer))

    def holds(self, weights: dict[str, Tensor], description: Description) -> bool:
        """Whether storing these would change nothing."""
        if not (self.config_path.exists() and is_intact(self.weights_path)) or self._is_another_model(description):
            return False
        same_facts = self._stored().roles.get(self.role) == description.facts
        return same_facts and weights_fingerprint(self.weights_path) == weights_fingerprint(weights)

    def _shared_files_lock(self) -> FileLock:
        """Other roles may be training too."""
        return FileLock(self.run_dir.with_name(f".{self.name}{_CONFIG}.lock"))

    @property
    def _live_shape_path(self) -> Path:
        return self.run_dir.with_name(f".{self.label}.shape")

    @contextmanager
    def _keep_shape(self, description: Description) -> Iterator[None]:
        """A new shape moves the model's other roles away, so runs of two shapes cannot go on under one name.

        A run that has not saved yet is not in the config. So each leaves a note of its shape for as long as it lasts.
        """
        shape, runs, name = _shape(description.config, description.tokenizer), self.run_dir.parent, self.name
        with self._shared_files_lock():
            labels = {path.name for path in runs.glob(f"{glob.escape(name)}-*")}
            labels |= {path.stem[1:] for path in runs.glob(f".{glob.escape(name)}-*.shape")}
            stored = self._stored_shape()
            for other in (self.as_role(label.removeprefix(f"{name}-")) for label in labels - {self.label}):
                note = other._live_shape_path
                if other._is_own_role() and (read_json(note) if note.exists() else stored or shape) != shape:
                    with other._lock():  # refused if that run is alive
                        pass
            write_json(self._live_shape_path, shape)
        try:
            yield
        finally:
            with self._shared_files_lock():
                self._live_shape_path.unlink(missing_ok=True)

    def _earlier_result(self, description: Description) -> str | None:
        if self._is_another_model(description):
            return f"{self.name}, which has another shape or tokenizer,"
        return super()._earlier_result(description)

    def _set_aside(self, description: Description, folder: Path, drafts: Drafts) -> None:
        """`folder` will work as a --save_dir. A new shape or tokenizer would strand the other roles, so all move."""
        is_another = self._is_another_model(description)
        for old in {self, *map(self.as_role, self.roles() if is_another else [])}:
            was_started_over = old == self or old._earlier_run_dir.exists()
            old._move_to(folder, old._earlier_run_dir if was_started_over else old.run_dir, drafts)
        for path in filter(Path.exists, (self.config_path, self.tokenizer_path)):
            if is_another:
                drafts.move_aside(path, folder / path.name)
            else:
                shutil.copy(path, drafts.of(folder / path.name))

    def _describe(self, description: Description, drafts: Drafts) -> None:
        config, tokenizer, facts = description
        if self.config_path.exists() and self.config_path not in drafts.moves:
            shape, chat_format, roles = self._stored()
        else:
            shape, chat_format, roles = replace(_without_yarn(config), dropout=0.0), tokenizer.chat_format, {}
        described = {role: vars(known) for role, known in (roles | {self.role: facts}).items()}
        rest = {"roles": described, "chat_format": chat_format and vars(chat_format)}
        write_text(drafts.of(self.tokenizer_path), tokenizer.definition)
        write_json(drafts.of(self.config_path), {"format_version": FORMAT_VERSION, **vars(shape), **rest})

    def write(self, path: Path, weights: dict[str, Tensor], description: Description) -> None:
        save_tensors(path, weights)
