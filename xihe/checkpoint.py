"""A saved role of a model: its weights, and the config and tokenizer that it shares with the other roles."""

import glob
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from torch import Tensor

from xihe.cli import Flags, option
from xihe.console import log
from xihe.errors import UserError
from xihe.evaluation.seen import Seen
from xihe.files import read_json, write_json, write_text
from xihe.result import BEST, Description, Result, RoleFacts, load_tensors, save_tensors, say_if_unfinished
from xihe.tokenizer import Tokenizer

FORMAT_VERSION = 1
_CONFIG = "-config.json"
ModelT = TypeVar("ModelT")


@dataclass(kw_only=True)
class ModelOptions(Flags):
    save_dir: Path = option(Path("out"), "folder that holds the models")
    model_name: str | None = option(None, "such as Xihe-106M; needed only when the folder holds several")


def model_names(save_dir: Path) -> list[str]:
    return sorted(path.name.removesuffix(_CONFIG) for path in save_dir.glob(f"*{_CONFIG}"))


def find_model(save_dir: Path, name: str | None) -> str:
    names = model_names(save_dir)
    if not names:
        raise UserError(f"there is no model in {save_dir}. Run pretrain.py first, or name another --save_dir")
    if name not in names and (name or len(names) > 1):
        problem = f"has no model named {name}" if name else "holds several models"
        raise UserError(f"{save_dir} {problem}. Choose with --model_name: {', '.join(names)}")
    return name or names[0]


@dataclass(frozen=True)
class Checkpoint(Result):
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

    def is_rewritten_by(self, other: Result) -> bool:
        return self.role.removesuffix(BEST) == other.role

    # Reading

    @classmethod
    def find(cls, save_dir: Path, name: str | None, role: str | None) -> "Checkpoint":
        found = cls(save_dir, find_model(save_dir, name), role or "Instruct")
        roles = found.roles()
        if role is None and len(last := [role for role in roles if not role.endswith(BEST)]) == 1:
            return found.as_role(last[0])
        if found.role not in roles and "-" in found.role and found._adapter_path.exists():
            method, _, adapter = found.role.partition("-")
            raise UserError(f"{found.role} is an adapter. Use --peft_method {method.lower()} --adapter_name {adapter}")
        if found.role not in roles:
            choices = ", ".join(roles) or "none"
            raise UserError(f"{found.weights_path} does not exist. Train it, or choose among these roles: {choices}")
        return found

    def _owner(self) -> str:
        """Xihe-5M-MoE-Base belongs to Xihe-5M-MoE, if there is one; it is not Xihe-5M's role "MoE-Base"."""
        names = [self.name, *model_names(self.save_dir)]
        return max((name for name in names if self.label.startswith(f"{name}-")), key=len)

    def roles(self) -> list[str]:
        files = self.save_dir.glob(f"{glob.escape(self.name)}-*.pth")
        roles = sorted(path.stem.removeprefix(f"{self.name}-") for path in files)
        return [role for role in roles if self.as_role(role)._owner() == self.name]

    def _stored(self) -> tuple[dict[str, Any], dict[str, RoleFacts]]:
        """The model's shape, and the facts of each role."""
        try:
            shape = read_json(self.config_path)
            if (version := shape.pop("format_version")) != FORMAT_VERSION:
                raise UserError(f"{self.config_path} has format {version}, which needs a newer Xihe")
            return shape, {role: RoleFacts(**facts) for role, facts in shape.pop("roles").items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self.config_path} is damaged, or is not a Xihe config ({error!r})") from None

    def facts(self) -> RoleFacts:
        _, roles = self._stored()
        if (role := self.role.removesuffix(BEST)) not in roles:
            raise UserError(
                f"{self.config_path} does not describe {role}. If you copied or renamed the weights, copy their "
                f'entry under "roles" too'
            )
        return roles[role]

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.tokenizer_path)

    def load(self, build: Callable[[dict[str, Any], dict[str, Any]], ModelT], **overrides: Any) -> ModelT:
        """Call `build(config, weights)`. An override of None leaves the stored setting."""
        say_if_unfinished(self.label, self.run_dir)
        config = self._stored()[0] | {"rope_theta": self.facts().rope_theta}
        config |= {name: value for name, value in overrides.items() if value is not None}
        try:
            return build(config, load_tensors(self.weights_path))
        except (RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"{self.weights_path} does not fit {self.config_path}: {reason}") from None

    # Writing

    def _name_is_reserved(self) -> bool:
        return super()._name_is_reserved() or self._owner() != self.name

    def _is_another_model(self, description: Description) -> bool:
        if not self.config_path.exists():
            return False
        shape, _ = self._stored()
        differs = any(description.config.get(key) != shape[key] for key in shape.keys() - {"dropout", "rope_theta"})
        return differs or self.tokenizer().fingerprint != description.tokenizer.fingerprint

    def begin_afresh(self, description: Description) -> None:
        """A new shape moves the old model's other roles away, which must not happen under a run in progress."""
        if self._is_another_model(description):
            for run in self.run_dir.parent.glob(f"{glob.escape(self.name)}-*"):
                other = self.as_role(run.name.removeprefix(f"{self.name}-"))
                if other != self and other._owner() == self.name:
                    with other._lock():
                        pass
        super().begin_afresh(description)

    def _new_home(self) -> Path:
        """A folder that works as a --save_dir."""
        folder = super()._new_home()
        for path in (self.config_path, self.tokenizer_path):
            if path.exists():
                shutil.copy(path, folder)
        return folder

    def set_aside(self, description: Description) -> Path | None:
        """A new shape or tokenizer would strand the other roles, so then they all move."""
        if not self._is_another_model(description):
            return super().set_aside(description)
        folder = self._new_home()
        for old in {self, *map(self.as_role, self.roles())}:
            old._move_to(folder, old._earlier_run_dir if old == self or old._earlier_run_dir.exists() else old.run_dir)
        self.config_path.unlink()
        log(f"Moved the earlier {self.name}, which has another shape or tokenizer, to {folder}")
        return folder

    def write(self, path: Path, weights: dict[str, Tensor], description: Description) -> None:
        config, tokenizer, facts = description
        with FileLock(self.run_dir.with_name(f".{self.name}{_CONFIG}.lock")):  # other roles may be training too
            shape, roles = self._stored() if self.config_path.exists() else (config | {"dropout": 0.0}, {})
            described = {role: vars(known) for role, known in (roles | {self.role: facts}).items()}
            write_text(self.tokenizer_path, tokenizer.definition)
            write_json(self.config_path, {"format_version": FORMAT_VERSION, **shape, "roles": described})
        save_tensors(path, weights)

    def store(self, weights: dict[str, Tensor], description: Description, made_from: Path | None = None) -> None:
        """Write weights that no training run made. An earlier result is set aside, as by a run.

        `made_from` is the run folder of what they were merged from, which knows the data that they have seen.
        """
        with self.claim():
            self.begin_afresh(description)
            self.set_aside(description)
            self.write(self.weights_path, weights, description)
            if made_from:
                Seen.by(made_from).write(self.run_dir)
            else:
                self.run_dir.rmdir()
