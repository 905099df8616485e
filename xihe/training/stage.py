"""Where a run starts from and what it writes."""

from dataclasses import dataclass, field, replace
from typing import Any

from xihe.checkpoint import Checkpoint
from xihe.errors import UserError
from xihe.result import Result, load_tensors
from xihe.tokenizer import Tokenizer
from xihe.training.options import FinetuneOptions

RESUME_VERSION = 1


@dataclass(frozen=True)
class Stage:
    target: Result
    tokenizer: Tokenizer
    source: Checkpoint | None = None  # None: random weights
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints of what else shapes it, such as a teacher


def read_resume_state(target: Result) -> dict[str, Any] | None:
    """The state of an interrupted run. A finished run leaves none."""
    if not target.resume_path.exists():
        return None
    try:
        state = load_tensors(target.resume_path)
    except UserError as error:
        raise UserError(f"{error}. Remove it to begin afresh") from None
    if state.get("format_version") != RESUME_VERSION:
        raise UserError(f"{target.resume_path} was written by a newer Xihe")
    return state


def find_source(options: FinetuneOptions) -> Checkpoint:
    source = Checkpoint.find(options.save_dir, options.model_name, options.init_from)
    if options.tokenizer_path and Tokenizer.load(options.tokenizer_path).fingerprint != source.tokenizer().fingerprint:
        raise UserError(f"{source.name} was trained with another tokenizer, and keeps it. Leave out --tokenizer_path")
    return source


def find_start(options: FinetuneOptions, save_as: str) -> tuple[Checkpoint, Stage]:
    """The weights to load, and the stage that leads from them to the role `save_as`."""
    source = find_source(options)
    target = source.as_role(save_as)
    if source.is_rewritten_by(target) and (state := read_resume_state(target)) and state["source_dir"]:
        # A role trained onto itself, and interrupted: its file is half-trained, and the real start was set aside.
        source = replace(source, save_dir=source.save_dir / state["source_dir"])
    return source, Stage(target, source.tokenizer(), source)
