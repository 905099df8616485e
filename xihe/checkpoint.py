"""A saved model. This is the one place that knows what its files are called and what is in them."""

import glob
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import BaseFileLock, FileLock, Timeout

from xihe.cli import Flags, option
from xihe.console import log
from xihe.errors import UserError
from xihe.files import atomic_write, read_json, write_json, write_text
from xihe.tokenizer import Tokenizer

FORMAT_VERSION = 1
_CONFIG, _BEST = "-config.json", "-best"
ModelT = TypeVar("ModelT")


@dataclass(kw_only=True)
class ModelOptions(Flags):
    save_dir: Path = option(Path("out"), "folder that holds the models")
    model_name: str | None = option(None, "such as Xihe-106M; needed only when the folder holds several")


@dataclass(kw_only=True)
class RoleOptions(ModelOptions):
    role: str | None = option(None, "which weights: Base, CPT, Instruct, ... (default: Instruct, or the only one)")

    def checkpoint(self) -> "Checkpoint":
        return Checkpoint.find(self.save_dir, self.model_name, self.role)


@dataclass(frozen=True)
class RoleFacts:
    """What one role of a model may have differently from the others."""

    chat: bool  # answers chats, or continues text
    max_seq_len: int  # the length it was trained at
    rope_theta: float


def model_names(save_dir: Path) -> list[str]:
    return sorted(path.name.removesuffix(_CONFIG) for path in save_dir.glob(f"*{_CONFIG}"))


def new_replaced_folder(save_dir: Path) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in count():
        folder = save_dir / "replaced" / (f"{stamp}-{attempt}" if attempt else stamp)
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def load_tensors(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"{path} is damaged, or is not a Xihe file ({type(error).__name__})") from None


def save_tensors(path: Path, tensors: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        torch.save(tensors, file)


@dataclass(frozen=True)
class Checkpoint:
    save_dir: Path
    name: str  # the model: one shape and one tokenizer
    role: str  # one set of weights for it

    @property
    def label(self) -> str:
        return f"{self.name}-{self.role}"

    @property
    def config_path(self) -> Path:
        return self.save_dir / f"{self.name}{_CONFIG}"

    @property
    def tokenizer_path(self) -> Path:
        return self.save_dir / f"{self.name}-tokenizer.json"

    @property
    def weights_path(self) -> Path:
        return self.save_dir / f"{self.label}.pth"

    @property
    def best_path(self) -> Path:
        return self.save_dir / f"{self.label}{_BEST}.pth"

    @property
    def run_dir(self) -> Path:
        return self.save_dir / "runs" / self.label

    @property
    def resume_path(self) -> Path:
        return self.run_dir / "resume.pt"

    @property
    def _earlier_run_dir(self) -> Path:
        return self.run_dir.with_name(f".{self.label}.earlier")

    def as_role(self, role: str) -> "Checkpoint":
        return replace(self, role=role)

    def is_rewritten_by(self, other: "Checkpoint") -> bool:
        return self.role.removesuffix(_BEST) == other.role

    # Reading

    @classmethod
    def find(cls, save_dir: Path, name: str | None, role: str | None) -> "Checkpoint":
        names = model_names(save_dir)
        if not names:
            raise UserError(f"there is no model in {save_dir}. Run pretrain.py first, or name another --save_dir")
        if name not in names and (name or len(names) > 1):
            problem = f"has no model named {name}" if name else "holds several models"
            raise UserError(f"{save_dir} {problem}. Choose with --model_name: {', '.join(names)}")
        found = cls(save_dir, name or names[0], role or "Instruct")
        roles = found.roles()
        if role is None and len(last := [role for role in roles if not role.endswith(_BEST)]) == 1:
            return found.as_role(last[0])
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
        if (role := self.role.removesuffix(_BEST)) not in roles:
            raise UserError(
                f"{self.config_path} does not describe {role}. If you copied or renamed the weights, copy their "
                f'entry under "roles" too'
            )
        return roles[role]

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.tokenizer_path)

    def load(self, build: Callable[[dict[str, Any], dict[str, Any]], ModelT], **overrides: Any) -> ModelT:
        """Call `build(config, weights)`. An override of None leaves the stored setting."""
        config = self._stored()[0] | {"rope_theta": self.facts().rope_theta}
        config |= {name: value for name, value in overrides.items() if value is not None}
        try:
            return build(config, load_tensors(self.weights_path))
        except (RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"{self.weights_path} does not fit {self.config_path}: {reason}") from None

    # Writing

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold this role for one run. The system frees the lock however the process ends."""
        for part in (self.name, self.role):
            if not re.fullmatch(r"\w[\w.-]{0,63}", part):
                raise UserError(f"{part!r} cannot name a model or role: use up to 64 letters, digits, _ . and -")
        if self.role.endswith(_BEST) or self._owner() != self.name:
            raise UserError(f"{self.weights_path} is reserved for other weights. Choose another --save_as")
        lock = self._acquire()
        try:
            self._restore_run_dir()  # after a kill
            yield
        finally:
            self._restore_run_dir()
            lock.release()

    def _acquire(self) -> BaseFileLock:
        self.run_dir.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.run_dir.with_name(f".{self.label}.lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another run is writing {self.weights_path}. Wait for it, or use another name") from None
        return lock

    def clear_run_dir(self) -> None:
        """Make room for a new run's record. An earlier result stays in place, and usable, until `set_aside`."""
        if self.run_dir.exists() and (self.weights_path.exists() or self.resume_path.exists()):
            self.run_dir.rename(self._earlier_run_dir)
        shutil.rmtree(self.run_dir, ignore_errors=True)
        self.run_dir.mkdir(parents=True)

    def _restore_run_dir(self) -> None:
        """Undo `clear_run_dir` for a run that saved nothing, so that the record matches the weights again."""
        if self._earlier_run_dir.exists():
            shutil.rmtree(self.run_dir, ignore_errors=True)
            self._earlier_run_dir.rename(self.run_dir)

    def _is_another_model(self, config: dict[str, Any], tokenizer: Tokenizer) -> bool:
        if not self.config_path.exists():
            return False
        shape, _ = self._stored()
        differs = any(config.get(key) != value for key, value in shape.items() if key not in ("dropout", "rope_theta"))
        return differs or self.tokenizer().fingerprint != tokenizer.fingerprint

    def check_writable(self, config: dict[str, Any], tokenizer: Tokenizer) -> None:
        """A new shape moves the old model's other roles away, which must not happen under a run in progress."""
        if self._is_another_model(config, tokenizer):
            for run in self.run_dir.parent.glob(f"{glob.escape(self.name)}-*"):
                other = self.as_role(run.name.removeprefix(f"{self.name}-"))
                if other != self and other._owner() == self.name:
                    other._acquire().release()

    def set_aside(self, config: dict[str, Any], tokenizer: Tokenizer) -> Path | None:
        """Move what a new result would overwrite or strand into a folder that works as a --save_dir."""
        whole_model = self._is_another_model(config, tokenizer)
        if not (whole_model or self.weights_path.exists() or self.best_path.exists() or self._earlier_run_dir.exists()):
            return None
        folder = new_replaced_folder(self.save_dir)
        for path in (self.config_path, self.tokenizer_path):
            if path.exists():
                shutil.copy(path, folder)
        (folder / "runs").mkdir()
        for old in [self, *map(self.as_role, self.roles() if whole_model else [])]:
            new = replace(old, save_dir=folder)
            run_dir = old._earlier_run_dir if old == self or old._earlier_run_dir.exists() else old.run_dir
            moves = {old.weights_path: new.weights_path, old.best_path: new.best_path, run_dir: new.run_dir}
            for source, destination in moves.items():
                if source.exists():
                    shutil.move(source, destination)
        if whole_model:
            self.config_path.unlink()
        what = f"{self.name}, which has another shape or tokenizer," if whole_model else self.label
        log(f"Moved the earlier {what} to {folder}")
        return folder

    def register(self, config: dict[str, Any], tokenizer: Tokenizer, facts: RoleFacts) -> None:
        """Store the config and tokenizer that this role's weights need."""
        with FileLock(self.run_dir.with_name(f".{self.name}{_CONFIG}.lock")):  # other roles may be training too
            shape, roles = self._stored() if self.config_path.exists() else (config | {"dropout": 0.0}, {})
            described = {role: vars(known) for role, known in (roles | {self.role: facts}).items()}
            write_text(self.tokenizer_path, tokenizer.definition)
            write_json(self.config_path, {"format_version": FORMAT_VERSION, **shape, "roles": described})
