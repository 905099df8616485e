"""The roles and adapters in a folder, as they are now: training may add or replace them while the server runs."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from threading import Lock

import torch

from xihe.base.errors import UserError
from xihe.data.tokenizer import Tokenizer
from xihe.inference.fused import for_decoding
from xihe.inference.products import DecodingDType
from xihe.model import XiheForCausalLM
from xihe.serving.errors import ApiError
from xihe.serving.options import ServingOptions
from xihe.store.adapter import StoredAdapter
from xihe.store.checkpoint import Checkpoint, model_names
from xihe.store.find import Saved, find_saved, saved_files

DEFAULT = "xihe"


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class ServedModel:
    """One version of a role or an adapter. It holds no base weights."""

    def __init__(self, find: Callable[[], Saved], path: Path, context: int | None) -> None:
        # Stamped before anything is read. A run writes the weights last, so they vouch for config and tokenizer too.
        self._stamps = {path: _stamp(path)}
        self.saved = find()
        if isinstance(self.saved, StoredAdapter):
            self._stamps[self.saved.base.weights_path] = _stamp(self.saved.base.weights_path)
        facts = self.saved.facts()
        self.name, self.chat, self.context = self.saved.label, facts.chat, context or facts.max_seq_len
        self._is_exact = False
        self.created = int(path.stat().st_mtime)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.saved.tokenizer()

    @cached_property
    def in_fp32(self) -> "ServedModel":
        """The same, as a model of its own that the engine loads in fp32."""
        exact = copy.copy(self)
        exact._is_exact = True
        return exact

    def load(self, device: torch.device, dtype: DecodingDType) -> XiheForCausalLM:
        """A role and the adapters on it share its weights in memory."""
        path = (self.saved.base if isinstance(self.saved, StoredAdapter) else self.saved).weights_path
        model, dtype = self.saved.load(), "float32" if self._is_exact else dtype
        return for_decoding(model, device, dtype, base=(path, self._stamps[path]) if self.is_current() else None)

    def is_current(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self._stamps.items())


class Catalog:
    def __init__(self, options: ServingOptions) -> None:
        self._folder, self._context = options.save_dir, options.max_seq_len
        if not options.model_name and not options.adapter_path:  # all are served, so several are no reason to refuse
            configs = {name: Checkpoint(self._folder, name, "").config_path for name in model_names(self._folder)}
            newest = max(configs, key=lambda name: configs[name].stat().st_mtime, default=None)
            options = replace(options, model_name=newest)
        self._default = options.find()
        self._opened: dict[str, ServedModel] = {}
        self._lock = Lock()

    def _scan(self) -> dict[str, Callable[[], ServedModel]]:
        """A client's name for a model is only ever looked up here, and never made into a path."""
        folder, default = self._folder, self._default
        finders: dict[str, tuple[Callable[[], Saved], Path]]
        finders = {name: (partial(find_saved, folder, None, name), path) for name, path in saved_files(folder).items()}
        if isinstance(default, StoredAdapter):  # it may lie elsewhere, or its base have another name
            path, base = default.weights_path, default.base
            finders[default.label] = (partial(StoredAdapter, path, folder, base.name, base.role), path)
        return {name: partial(ServedModel, find, path, self._context) for name, (find, path) in finders.items()}

    def find(self, name: str) -> ServedModel:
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

    def listing(self) -> dict[str, ServedModel]:
        """The default comes first. A file that cannot be opened is left out, and tells why when asked for by name."""
        usable = {}
        for name in [DEFAULT, *self._scan()]:
            with suppress(UserError, ApiError, OSError):
                usable[name] = self.find(name)
        return usable
