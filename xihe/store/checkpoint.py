"""A saved role of a model: its weights, and the config and tokenizer that it shares with the other roles."""

import glob
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.files import read_json, write_json, write_text
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheConfig, XiheForCausalLM
from xihe.store.artifact import BEST, Artifact, Description, RoleFacts, warn_if_unfinished
from xihe.store.seen import Seen
from xihe.store.weights import load_tensors, save_tensors

FORMAT_VERSION = 1
_CONFIG = "-config.json"


def model_names(save_dir: Path) -> list[str]:
    return sorted(path.name.removesuffix(_CONFIG) for path in save_dir.glob(f"*{_CONFIG}"))


def owner_of(label: str, names: list[str]) -> str | None:
    """Xihe-5M-MoE-Base belongs to Xihe-5M-MoE, if there is one; it is not Xihe-5M's role "MoE-Base"."""
    return max((name for name in names if label.startswith(f"{name}-")), key=len, default=None)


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

    def load(self, dropout: float = 0.0, rope_theta: float | None = None) -> XiheForCausalLM:
        """The model, on the CPU and in eval mode. `rope_theta` defaults to the one that it was trained with."""
        warn_if_unfinished(self.label, self.run_dir)
        config, _ = self._stored()
        config.update(dropout=dropout, rope_theta=rope_theta or self.facts().rope_theta)
        try:
            return XiheForCausalLM.from_state_dict(XiheConfig(**config), load_tensors(self.weights_path))
        except (RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"{self.weights_path} does not fit {self.config_path}: {reason}") from None

    # Writing

    def _name_is_reserved(self) -> bool:
        return super()._name_is_reserved() or not self._is_own_role()

    def _is_another_model(self, description: Description) -> bool:
        if not self.config_path.exists():
            return False
        shape, config = self._stored()[0], vars(description.config)
        differs = any(config.get(key) != shape[key] for key in shape.keys() - {"dropout", "rope_theta"})
        return differs or self.tokenizer().fingerprint != description.tokenizer.fingerprint

    def start_over(self, description: Description) -> None:
        """A new shape moves the old model's other roles away, which must not happen under a run in progress."""
        if self._is_another_model(description):
            for run in self.run_dir.parent.glob(f"{glob.escape(self.name)}-*"):
                other = self.as_role(run.name.removeprefix(f"{self.name}-"))
                if other != self and other._is_own_role():
                    with other._lock():
                        pass
        super().start_over(description)

    def _new_replaced_folder(self) -> Path:
        """A folder that works as a --save_dir."""
        folder = super()._new_replaced_folder()
        for path in (self.config_path, self.tokenizer_path):
            if path.exists():
                shutil.copy(path, folder)
        return folder

    def set_aside(self, description: Description) -> Path | None:
        """A new shape or tokenizer would strand the other roles, so then they all move."""
        if not self._is_another_model(description):
            return super().set_aside(description)
        folder = self._new_replaced_folder()
        for old in {self, *map(self.as_role, self.roles())}:
            old._move_to(folder, old._earlier_run_dir if old == self or old._earlier_run_dir.exists() else old.run_dir)
        self.config_path.unlink()
        log(f"Moved the earlier {self.name}, which has another shape or tokenizer, to {folder}")
        return folder

    def write(self, path: Path, weights: dict[str, Tensor], description: Description) -> None:
        config, tokenizer, facts = description
        with FileLock(self.run_dir.with_name(f".{self.name}{_CONFIG}.lock")):  # other roles may be training too
            shape, roles = self._stored() if self.config_path.exists() else (vars(config) | {"dropout": 0.0}, {})
            described = {role: vars(known) for role, known in (roles | {self.role: facts}).items()}
            write_text(self.tokenizer_path, tokenizer.definition)
            write_json(self.config_path, {"format_version": FORMAT_VERSION, **shape, "roles": described})
        save_tensors(path, weights)

    def store(self, weights: dict[str, Tensor], description: Description, made_from: Path | None = None) -> None:
        """Write weights that no training run made. An earlier result is set aside, as by a run.

        `made_from` is the run folder of what they were merged from, which knows the data that they have seen.
        """
        with self.claim():
            self.start_over(description)
            self.set_aside(description)
            self.write(self.weights_path, weights, description)
            if made_from:
                Seen.by(made_from).write(self.run_dir)
            else:
                self.run_dir.rmdir()
