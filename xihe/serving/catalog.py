"""The roles and adapters in a folder, as they are now: training may add or replace them while the server runs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from threading import Lock

from xihe.adapters.stored import METHODS, StoredAdapter
from xihe.checkpoint import Checkpoint, model_names
from xihe.errors import UserError
from xihe.selection import Saved
from xihe.serving.errors import ApiError
from xihe.serving.options import ServingOptions
from xihe.tokenizer import Tokenizer

DEFAULT = "xihe"


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class Served:
    """One version of a role or an adapter. It holds no base weights."""

    def __init__(self, source: Checkpoint | Callable[[], StoredAdapter], path: Path, context: int | None) -> None:
        # Stamped before anything is read. A run writes the weights last, so they vouch for config and tokenizer too.
        self._stamps = {path: _stamp(path)}
        self.saved: Saved = source if isinstance(source, Checkpoint) else source()
        if isinstance(self.saved, StoredAdapter):
            self._stamps[self.saved.base.weights_path] = _stamp(self.saved.base.weights_path)
        facts = self.saved.facts()
        self.name, self.chat, self.context = self.saved.label, facts.chat, context or facts.max_seq_len
        self.created = int(path.stat().st_mtime)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.saved.tokenizer()

    def is_current(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self._stamps.items())


class Catalog:
    def __init__(self, options: ServingOptions) -> None:
        self._folder, self._context = options.save_dir, options.max_seq_len
        if not options.model_name and not options.adapter_path:  # all are served, so several are no reason to refuse
            configs = {name: Checkpoint(self._folder, name, "").config_path for name in model_names(self._folder)}
            newest = max(configs, key=lambda name: configs[name].stat().st_mtime, default=None)
            options = replace(options, model_name=newest)
        self._default = options.checkpoint()
        self._opened: dict[str, Served] = {}
        self._lock = Lock()

    def _scan(self) -> dict[str, Callable[[], Served]]:
        """A client's name for a model is only ever looked up here, and never made into a path."""
        folder = self._folder
        sources: list[tuple[Path, Checkpoint | Callable[[], StoredAdapter]]] = []
        for name in model_names(folder):
            model = Checkpoint(folder, name, "")
            sources += [(role.weights_path, role) for role in map(model.as_role, model.roles())]
        for method in METHODS:
            sources += [(path, partial(StoredAdapter, path, folder)) for path in sorted(folder.glob(f"{method}/*.pth"))]
        if isinstance(chosen := self._default, StoredAdapter):  # it may lie elsewhere, or its base have another name
            sources.append(
                (chosen.path, partial(StoredAdapter, chosen.path, folder, chosen.base.name, chosen.base.role))
            )
        return {path.stem: partial(Served, source, path, self._context) for path, source in sources}

    def find(self, name: str) -> Served:
        """The same object for as long as the files stay the same."""
        name = self._default.label if name == DEFAULT else name
        with self._lock:
            if name not in self._opened or not self._opened[name].is_current():
                self._opened.pop(name, None)
                if name not in (found := self._scan()):
                    problem = f"there is no model {name[:200]!r}. Choose among: {', '.join([DEFAULT, *found])}"
                    raise ApiError(404, problem, code="model_not_found", param="model")
                self._opened[name] = found[name]()
            return self._opened[name]

    def listing(self) -> dict[str, Served]:
        """The default comes first. A file that cannot be opened is left out, and tells why when asked for by name."""
        usable = {}
        for name in [DEFAULT, *self._scan()]:
            with suppress(UserError, ApiError, OSError):
                usable[name] = self.find(name)
        return usable
