"""The machinery behind Xihe's scripts. Nothing in this package imports a root file."""

from pathlib import Path

__version__ = "0.1.0"

_PACKAGE = Path(__file__).resolve().parent
# The folder of the scripts and model/. A wheel carries them inside the package, a clone beside it.
ROOT = _PACKAGE / "scripts" if (_PACKAGE / "scripts").is_dir() else _PACKAGE.parent
