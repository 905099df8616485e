"""Xihe: from your own text to a small language model.

    import xihe

    xihe.pretrain(data_path="data/text")  # every command is a function, with its flags as keywords
    print(xihe.load("out").chat("Once upon a time"))

Importing this package loads no library: torch comes with the first name that needs it.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xihe.api import Conversation, CutOffWarning, Model, load
    from xihe.base.cli import keep_freed_memory
    from xihe.base.errors import UserError
    from xihe.base.interrupts import Interrupted

__version__ = "0.1.0"
__all__ = ["Conversation", "CutOffWarning", "Interrupted", "Model", "UserError", "keep_freed_memory", "load"]

# ROOT holds model.py, dataset.py and model/. A wheel carries them inside this package. In a clone they lie beside it,
# and are put on its path, so they are xihe.model and xihe.dataset in both, whatever else is called model.py.
ROOT = Path(__file__).resolve().parent
if not (ROOT / "model.py").exists():
    ROOT = ROOT.parent
    __path__.append(str(ROOT))

_HOMES = {"UserError": "base.errors", "Interrupted": "base.interrupts", "keep_freed_memory": "base.cli"}


def __getattr__(name: str) -> Any:
    scripts = import_module("xihe.scripts")
    if name in scripts.COMMANDS:
        return scripts.as_function(name)
    if name in __all__:
        return getattr(import_module(f"xihe.{_HOMES.get(name, 'api')}"), name)
    if name in ("model", "dataset"):
        return import_module(f"xihe.{name}")
    raise AttributeError(f"module 'xihe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__, *import_module("xihe.scripts").COMMANDS]
