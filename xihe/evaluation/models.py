"""The roles and adapters to evaluate, by name."""

from pathlib import Path

from xihe.adapters.stored import METHODS, StoredAdapter, adapters_of
from xihe.checkpoint import Checkpoint, find_model, model_names
from xihe.errors import UserError
from xihe.evaluation.options import EvalOptions
from xihe.files import file_fingerprint, read_json
from xihe.result import BEST
from xihe.selection import Saved


def model_name(saved: Saved) -> str:
    return saved.name if isinstance(saved, Checkpoint) else saved.base.name


def find_named(typed: str, folder: Path, default_model: str | None) -> Saved:
    """A role or an adapter, as its file is named: CPT, LoRA-Poems or Xihe-5M-CPT. Or an adapter's path."""
    if typed.endswith(".pth"):
        return StoredAdapter(Path(typed), folder)
    owners = [name for name in model_names(folder) if typed.startswith(f"{name}-")]
    name = max(owners, key=len) if owners else find_model(folder, default_model)
    role = Checkpoint(folder, name, typed.removeprefix(f"{name}-"))
    if role.role in role.roles():
        return role
    adapters = {
        f"{kind.title}-{adapter}": path
        for method, kind in METHODS.items()
        for adapter, path in adapters_of(folder, name, method).items()
    }
    if role.role not in adapters:
        known = ", ".join(known for known in [*role.roles(), *adapters] if not known.endswith(BEST))
        raise UserError(f"{name} has no role or adapter named {role.role}. Choose among: {known}")
    return StoredAdapter(adapters[role.role], folder)


def _check_reference(saved: Saved, reference: Checkpoint) -> None:
    """A role keeps its name when it is trained again, so the name alone does not show what DPO started from."""
    record = saved.run_dir / "run.json"
    settings = read_json(record)["settings"] if record.exists() else {}
    is_its_start = "--beta" in settings and settings.get("starting role") == reference.label != saved.label
    if is_its_start and settings["starting weights"] != file_fingerprint(reference.weights_path):
        raise UserError(
            f"{reference.label} was trained again after {saved.label} started from it, so it is no longer its "
            f"reference. The earlier one is in {saved.save_dir / 'replaced'}. Leave out --reference, or rerun dpo.py"
        )


def choose_models(options: EvalOptions) -> tuple[list[Saved], Saved | None]:
    """Those to score, with the one that --role or the adapter flags name first; and the reference."""
    names = [name.strip() for typed in options.compare or [] for name in typed.split(",") if name.strip()]
    one_is_named = options.role or options.peft_method or options.adapter_name or options.adapter_path
    chosen = [options.checkpoint()] if one_is_named or not names else []
    chosen += [find_named(name, options.save_dir, options.model_name) for name in names]
    reference = find_named(options.reference, options.save_dir, model_name(chosen[0])) if options.reference else None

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
