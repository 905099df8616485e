"""Finding a saved model, by name or by flags. What is found has `load()`, `tokenizer()` and `facts()`."""

from dataclasses import dataclass
from pathlib import Path

from xihe.adapters import METHODS, Method
from xihe.base.console import quoted
from xihe.base.errors import UserError
from xihe.base.flags import Flags, option
from xihe.store.adapter import StoredAdapter
from xihe.store.artifact import BEST, IMPORTED
from xihe.store.checkpoint import Checkpoint, model_names, owner_of

Saved = Checkpoint | StoredAdapter


def saved_files(save_dir: Path) -> dict[str, Path]:
    """Every role and adapter in a folder, by its label, such as Xihe-5M-CPT or Xihe-5M-LoRA-Poems."""
    models = [Checkpoint(save_dir, name, "") for name in model_names(save_dir)]
    roles = [model.as_role(role).weights_path for model in models for role in model.roles()]
    adapters = [path for method in METHODS for path in sorted(save_dir.glob(f"{method}/*.pth"))]
    return {path.stem: path for path in roles + adapters}


def find_model(save_dir: Path, name: str | None) -> str:
    names = model_names(save_dir)
    if not names:
        nearby = (*sorted(save_dir.glob("*/")), ModelOptions.save_dir, *sorted(ModelOptions.save_dir.glob("*/")))
        if flags := {f"--save_dir {quoted(folder)}": None for folder in nearby if model_names(folder)}:
            raise UserError(f"there is no model in {save_dir} itself. Use {' or '.join(flags)}")
        raise UserError(
            f"there is no model in {save_dir}. Run pretrain.py or import_model.py first, or name another --save_dir"
        )
    if name and name not in names:  # it may be a teacher's, which has another flag
        raise UserError(f"{save_dir} has no model named {name}. Choose among: {', '.join(names)}")
    if not name and len(names) > 1:
        raise UserError(f"{save_dir} holds several models. Choose with --model_name: {', '.join(names)}")
    return name or names[0]


def usual_role(save_dir: Path, model_name: str | None, role: str) -> str:
    """A command's default: `role`, or the imported weights while the model has no such role."""
    roles = Checkpoint(save_dir, find_model(save_dir, model_name), role).roles()
    return IMPORTED if role not in roles and IMPORTED in roles else role


def find_saved(save_dir: Path, model_name: str | None = None, name: str | None = None) -> Saved:
    """`name` is a role (CPT), an adapter (LoRA-Poems), a label (Xihe-5M-CPT) or an adapter's path.

    The default is the model's only role, or else Instruct, or else the imported weights.
    """
    files, models = saved_files(save_dir), model_names(save_dir)
    if name and name.endswith(".pth") and not any(label.endswith(name) for label in files):
        return StoredAdapter(Path(name), save_dir, model_name)
    if name in files and model_name in (None, owner_of(name, models)):
        label = name
    else:
        model = find_model(save_dir, model_name)
        own = [label.removeprefix(f"{model}-") for label in files if owner_of(label, models) == model]
        last = [role for role in own if not role.endswith(BEST)]
        roles = [role for role in last if files[f"{model}-{role}"].parent == save_dir]
        if name is None:
            name = roles[0] if len(roles) == 1 else usual_role(save_dir, model, "Instruct")
        if name not in own:
            choices = ", ".join(last) or "none"
            raise UserError(f"{model} in {save_dir} has no role or adapter named {name}. Choose among: {choices}")
        label = f"{model}-{name}"
    if files[label].parent == save_dir and (owner := owner_of(label, models)):
        return Checkpoint(save_dir, owner, label.removeprefix(f"{owner}-"))
    return StoredAdapter(files[label], save_dir)


def find_role(save_dir: Path, model_name: str | None, role: str | None) -> Checkpoint:
    """For what needs all of a model's weights in one file, such as the start of a training run."""
    if isinstance(found := find_saved(save_dir, model_name, role), StoredAdapter):
        raise UserError(
            f"{role} is an adapter, but a role is needed here. Merge it into one with convert_model.py --save_as"
        )
    return found


def _adapter_path(save_dir: Path, model_name: str, method: Method, name: str | None) -> Path:
    start = f"{model_name}-{METHODS[method].title}-"
    files = saved_files(save_dir).items()
    paths = {key.removeprefix(start): path for key, path in files if key.startswith(start) and path.parent != save_dir}
    if not paths:
        raise UserError(f"{save_dir / method} holds no adapter for {model_name}. Train one with {method}_sft.py")
    last = [name for name in paths if not name.endswith(BEST)]
    if name not in paths and (name or len(last) != 1):
        problem = f"has no {method} adapter named {name}" if name else f"has several {method} adapters"
        raise UserError(f"{model_name} {problem}. Choose with --adapter_name: {', '.join(sorted(paths))}")
    return paths[name or last[0]]


@dataclass(kw_only=True)
class ModelOptions(Flags):
    save_dir: Path = option(Path("out"), "folder that holds the models")
    model_name: str | None = option(None, "such as Xihe-106M; needed only when the folder holds several")


@dataclass(kw_only=True)
class AdapterChoice(ModelOptions):
    peft_method: Method | None = option(None, "add an adapter that was trained by this method")
    adapter_name: str | None = option(None, "which one; needed only when the method has several")
    adapter_path: Path | None = option(None, "or add the adapter at this path")

    def find_adapter(self, base_role: str | None) -> StoredAdapter | None:
        if self.adapter_path:  # the file says what it is
            return StoredAdapter(self.adapter_path, self.save_dir, self.model_name, base_role)
        if self.peft_method:
            name = find_model(self.save_dir, self.model_name)
            path = _adapter_path(self.save_dir, name, self.peft_method, self.adapter_name)
            return StoredAdapter(path, self.save_dir, name, base_role)
        if self.adapter_name:
            raise UserError("--adapter_name needs --peft_method, such as --peft_method lora")
        return None


@dataclass(kw_only=True)
class RoleOptions(AdapterChoice):
    role: str | None = option(None, "CPT, LoRA-Poems, ... (default: the adapter's base, Instruct, or the only one)")

    def find(self) -> Saved:
        return self.find_adapter(self.role) or find_saved(self.save_dir, self.model_name, self.role)
