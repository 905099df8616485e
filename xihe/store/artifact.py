"""What a run writes, a role or an adapter: its file names, its lock, and how an earlier one is set aside."""

import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from xihe.base.console import log
from xihe.base.errors import UserError, explain_full_disk
from xihe.base.files import Drafts, atomic_group, locked
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheConfig

BEST = "-best"
IMPORTED = "Imported"  # the role that import_model.py writes, and that no stage writes by default
_RESUME = "resume.pt"


@dataclass(frozen=True)
class RoleFacts:
    """What one role or adapter of a model may have differently from the others."""

    chat: bool  # answers chats, or continues text
    max_seq_len: int  # the length it was trained at
    rope_theta: float
    source: dict[str, str | None] | None = None  # name, revision and licence of the imported model that it comes from
    yarn: dict[str, Any] | None = None  # the config's rope_scaling, if its context was extended


class Description(NamedTuple):
    """All that is needed, beside a native model's weights, to use them."""

    config: XiheConfig
    tokenizer: Tokenizer
    facts: RoleFacts


def warn_if_unfinished(label: str, run_dir: Path) -> None:
    if (run_dir / _RESUME).exists():
        log(f"The training of {label} has not finished: these are the weights of its last save.")


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UserError(f"{name!r} cannot name a model, role or adapter: use up to 64 letters, digits, _ . and -")


def short_name(model_path: str) -> str:
    """A model's name from a folder or a hub name."""
    return re.sub(r"[^\w.-]", "_", Path(model_path).resolve().name).lstrip(".-")[:64] or "model"


@contextmanager
def new_replaced_folder(save_dir: Path) -> Iterator[Path]:
    """If nothing comes to be moved there, it is removed again."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in count():
        folder = save_dir / "replaced" / (f"{stamp}-{attempt}" if attempt else stamp)
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    try:
        yield folder
    finally:
        for empty in (*folder.iterdir(), folder, folder.parent):
            with suppress(OSError):  # rmdir leaves a file, and a folder that holds any
                empty.rmdir()


def _earlier(run_dir: Path) -> Path:
    return run_dir.with_name(f".{run_dir.name}.earlier")


def record_of(run_dir: Path) -> Path:
    """The record of the weights that now have this name.

    The best weights share that of the last. Until a new run first saves, the weights are still the earlier run's.
    """
    run_dir = run_dir.with_name(run_dir.name.removesuffix(BEST))
    return _earlier(run_dir) if _earlier(run_dir).exists() else run_dir


@dataclass(frozen=True)
class Artifact(ABC):
    save_dir: Path
    name: str  # the model: one shape and one tokenizer
    role: str  # one set of weights for it, such as Instruct or LoRA-Poems

    @property
    def label(self) -> str:
        return f"{self.name}-{self.role}"

    @property
    def _role_path(self) -> Path:
        return self.save_dir / f"{self.label}.pth"

    @property
    def _adapter_path(self) -> Path:
        return self.save_dir / self.role.partition("-")[0].lower() / f"{self.label}.pth"

    @property
    @abstractmethod
    def weights_path(self) -> Path: ...

    @property
    def best_path(self) -> Path:
        return self.weights_path.with_name(f"{self.label}{BEST}.pth")

    @property
    def run_dir(self) -> Path:
        return self.save_dir / "runs" / self.label

    @property
    def resume_path(self) -> Path:
        return self.run_dir / _RESUME

    @property
    def _earlier_run_dir(self) -> Path:
        return _earlier(self.run_dir)

    @abstractmethod
    def write(self, path: Path, weights: dict[str, Tensor], description: Any) -> None:
        """Store `weights` in the draft of `weights_path` or `best_path`."""

    @contextmanager
    def saving(self, description: Any, is_first: bool) -> Iterator[tuple[Drafts, Path | None]]:
        """Write the new files' drafts inside this. Until all of them are whole, nothing else changes.

        A run's first save moves an earlier result to a folder under replaced/, which is yielded too.
        """
        with explain_full_disk(self.weights_path), ExitStack() as stack:
            stack.enter_context(self._shared_files_lock())
            earlier = self._earlier_result(description) if is_first else None
            folder = stack.enter_context(new_replaced_folder(self.save_dir)) if earlier else None
            with atomic_group(self.weights_path) as drafts:
                if folder:
                    self._set_aside(description, folder, drafts)
                self._describe(description, drafts)
                yield drafts, folder
        if folder:
            log(f"Moved the earlier {earlier} to {folder}")

    @contextmanager
    def storing(self, weights: dict[str, Tensor], description: Any) -> Iterator[None]:
        """Write weights that no run made, and set an earlier result aside. Inside, `run_dir` may be filled."""
        with self.claim(description):
            self.start_over()
            with self.saving(description, is_first=True) as (drafts, _):
                self.write(drafts.of(self.weights_path), weights, description)
                yield
            if not any(self.run_dir.iterdir()):
                self.run_dir.rmdir()

    def store(self, weights: dict[str, Tensor], description: Any) -> None:
        with self.storing(weights, description):
            pass

    def _name_is_reserved(self) -> bool:
        """A role and an adapter of one name would share a run folder."""
        others = {self._role_path, self._adapter_path} - {self.weights_path}
        return self.role.endswith(BEST) or ("-" in self.role and any(path.exists() for path in others))

    @contextmanager
    def claim(self, description: Any) -> Iterator[None]:
        """Hold this name for one run."""
        check_name(self.name)
        check_name(self.role)
        if self._name_is_reserved():
            raise UserError(f"the name {self.label} is reserved for other weights. Choose another")
        with self._lock(), self._keep_shape(description):
            try:
                self._restore_run_dir()  # after a kill
                yield
            finally:
                self._restore_run_dir()

    def _lock(self) -> AbstractContextManager[None]:
        return locked(self.run_dir.with_name(f".{self.label}.lock"), self.weights_path)

    def start_over(self) -> None:
        """Make room for a new run's record. An earlier result stays in place, and usable, until the first save."""
        if self.run_dir.exists() and (self.weights_path.exists() or self.resume_path.exists()):
            self.run_dir.rename(self._earlier_run_dir)
        shutil.rmtree(self.run_dir, ignore_errors=True)
        self.run_dir.mkdir(parents=True)

    def _restore_run_dir(self) -> None:
        """Undo `start_over` for a run that saved nothing, so that the record matches the weights again."""
        if self._earlier_run_dir.exists():
            shutil.rmtree(self.run_dir, ignore_errors=True)
            self._earlier_run_dir.rename(self.run_dir)

    def _earlier_result(self, description: Any) -> str | None:
        """What a new result would overwrite, in words."""
        exists = any(path.exists() for path in (self.weights_path, self.best_path, self._earlier_run_dir))
        return self.label if exists else None

    def _set_aside(self, description: Any, folder: Path, drafts: Drafts) -> None:
        self._move_to(folder, self._earlier_run_dir, drafts)

    def _move_to(self, folder: Path, run_dir: Path, drafts: Drafts) -> None:
        new = replace(self, save_dir=folder)
        moves = {self.weights_path: new.weights_path, self.best_path: new.best_path, run_dir: new.run_dir}
        for source, destination in moves.items():
            drafts.move_aside(source, destination)

    # A role shares its model's config and tokenizer with the other roles. An adapter shares nothing.

    def _keep_shape(self, description: Any) -> AbstractContextManager[object]:
        return nullcontext()

    def _shared_files_lock(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _describe(self, description: Any, drafts: Drafts) -> None:  # noqa: B027
        """Draft the shared files."""
