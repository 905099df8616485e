"""The flags of eval_model.py, and the models that they name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from xihe.base.devices import DEVICE_HELP
from xihe.base.errors import UserError
from xihe.base.files import file_fingerprint
from xihe.base.flags import option
from xihe.data.options import ReadOptions
from xihe.inference.answer_format import AnswerFormat
from xihe.inference.products import DTYPE_HELP, DecodingDType
from xihe.inference.sampling import GreedyByDefault
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import RoleOptions, Saved, find_saved, saved_files
from xihe.store.runs import read_record


@dataclass(kw_only=True)
class EvalOptions(AnswerFormat, GreedyByDefault, ReadOptions, RoleOptions):
    needs_answers = False

    compare: list[str] | None = option(None, "roles and adapters to put side by side, such as Base,CPT,LoRA-Poems")
    reference: str | None = option(None, "on pairs, also score what was gained since this role, as DPO does")

    data_path: list[str] | None = option(None, "files or folders, each scored on its own", positional=True)
    prompts: list[str] | None = option(None, "answer these, and score the answers if the rows have their own")
    max_samples: int | None = option(None, "score only this many of each file, drawn by --seed", at_least=1)
    max_seq_len: int | None = option(
        None, "tokens per sample (default: the shortest trained length; 1024 for pairs)", at_least=1, at_most=32768
    )
    by_position: bool = option(False, "also give the loss of documents for each stretch of the context")
    choice_style: Literal["auto", "text", "letter"] = option(
        "auto", "score each option's own text, or list them and score A-D; auto is letter for MMLU's layout alone"
    )

    only_reference_answers: bool = option(False, "allow only the answers that the file's rows have, as for labels")
    max_new_tokens: int = option(128, "longest answer", at_least=1, at_most=32768)
    seed: int | None = option(0, "for --max_samples, and for each prompt's sampling", at_least=0, below=2**63)

    batch_size: int | None = option(None, "changes only the rounding (default: 8, and 32 for prompts)", at_least=1)
    device: str = option("auto", DEVICE_HELP)
    dtype: DecodingDType = option("auto", f"{DTYPE_HELP}. Losses are always in float32")
    json: bool = option(False, "print one JSON object instead of the table")
    report: Path | None = option(None, "also write one self-contained HTML page here")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data_path and not self.prompts:
            raise UserError("--data_path or --prompts is required: name the files to evaluate on")
        if self.only_reference_answers and self.answer_format:
            raise UserError("--only_reference_answers cannot go with --json_schema or --allowed_answers")


def _check_reference(saved: Saved, reference: Checkpoint) -> None:
    """A role keeps its name when it is trained again, so the name alone does not show what DPO started from."""
    settings = read_record(saved.run_dir).get("settings", {})
    is_its_start = "--beta" in settings and settings.get("starting role") == reference.label != saved.label
    if is_its_start and settings["starting weights"] != file_fingerprint(reference.weights_path):
        raise UserError(
            f"{reference.label} was trained again after {saved.label} started from it, so it is no longer its "
            f"reference. The earlier one is in {saved.save_dir / 'replaced'}. Leave out --reference, or rerun dpo.py"
        )


def choose_models(options: EvalOptions) -> tuple[list[Saved], Saved | None]:
    """Those to score, with the one that --role or the adapter flags name first; and the reference."""

    def find(name: str, default_model: str | None) -> Saved:
        says_its_model = name in saved_files(options.save_dir) or name.endswith(".pth")
        return find_saved(options.save_dir, None if says_its_model else default_model, name)

    names = [name.strip() for typed in options.compare or [] for name in typed.split(",") if name.strip()]
    one_is_named = options.role or options.peft_method or options.adapter_name or options.adapter_path
    chosen = [options.find()] if one_is_named or not names else []
    chosen += [find(name, options.model_name) for name in names]
    reference = find(options.reference, chosen[0].name) if options.reference else None

    labels = [saved.label for saved in chosen]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise UserError(f"{twice} is named twice. Name it once, or rename one of the files")
    tokenizer = chosen[0].tokenizer().fingerprint
    for other in filter(None, [*chosen[1:], reference]):
        if other.tokenizer().fingerprint != tokenizer:
            raise UserError(
                f"{labels[0]} and {other.label} have different tokenizers, so their samples would differ. "
                "Evaluate each on its own, and compare bits per byte"
            )
    if isinstance(reference, Checkpoint):
        for saved in chosen:
            _check_reference(saved, reference)
    return chosen, reference
