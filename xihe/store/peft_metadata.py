"""What peft does not record about an adapter's base. It is kept in xihe.json, in the adapter's folder."""

from pathlib import Path
from typing import Any

from xihe.base.errors import UserError
from xihe.base.files import file_fingerprint, fingerprint, read_json, write_json

_NAME, _VERSION = "xihe.json", 1


def base_fingerprint(name: str | Path) -> str | None:
    """Of a folder's weights. The hub keeps track of its own."""
    files = sorted(path for path in Path(name).glob("*") if path.suffix in (".safetensors", ".bin"))
    return fingerprint(*map(file_fingerprint, files)) if files else None


def write_peft_metadata(adapter: Path, metadata: dict[str, Any]) -> None:
    write_json(adapter / _NAME, {"format_version": _VERSION, **metadata})


def check_weights(folder: Path) -> None:
    """safetensors has no checksum, so a folder that Xihe trained has the fingerprint of its own weights."""
    if (wanted := read_peft_metadata(folder).get("fingerprint")) and wanted != base_fingerprint(folder):
        raise UserError(
            f'the weights in {folder} are damaged. If you changed them yourself, remove "fingerprint" from its {_NAME}'
        )


def read_peft_metadata(adapter: Path) -> dict[str, Any]:
    """Empty for an adapter that Xihe did not write."""
    try:
        metadata = read_json(adapter / _NAME)
    except FileNotFoundError:
        return {}
    except ValueError:
        raise UserError(f"{adapter / _NAME} is damaged") from None
    if metadata.get("format_version") != _VERSION:
        raise UserError(f"{adapter} was written by a newer Xihe")
    return metadata
