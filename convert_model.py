"""Export a model for transformers, vLLM or llama.cpp and check the export, or merge an adapter into its base."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from xihe.adapters.lora import LoRA
from xihe.adapters.projections import plain_weights
from xihe.base.cli import run
from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.convert.families import Shell
from xihe.convert.folder import export
from xihe.convert.peft_lora import UnmergedLoRA
from xihe.model import XiheForCausalLM
from xihe.store.adapter import StoredAdapter
from xihe.store.artifact import Description
from xihe.store.find import RoleOptions
from xihe.store.seen import Seen


@dataclass(kw_only=True)
class Options(RoleOptions):
    output_path: Path | None = option(
        None, "folder to write (default: <name>-<role>-HF or -GGUF in --save_dir)", alias="transformers_path"
    )
    shell: Literal[Shell, "gguf"] = option(
        "auto", "auto is the model's own family; xihe needs trust_remote_code; gguf is for llama.cpp"
    )
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] | None = option(
        None, "precision of the weights; q8_0 is GGUF's (default: float32, or an import's own)"
    )
    merge: bool = option(True, "merge the adapter; --no-merge exports a LoRA beside its base, in peft's format")
    save_as: str | None = option(None, "write the merged weights as this role, and export only to --output_path")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.save_as and not self.merge:
            raise UserError("a role holds merged weights, so --save_as cannot go with --no-merge")
        if self.output_path and self.output_path.suffix.lower() == ".gguf" and self.shell != "gguf":
            raise UserError("for GGUF, add --shell gguf. --output_path names a folder, which then holds the file")
        if self.dtype == "q8_0" and self.shell != "gguf":
            raise UserError("only GGUF has q8_0. Add --shell gguf, or use --dtype float16")


def main(options: Options) -> Path:
    saved, unmerged = options.find(), None
    if not isinstance(saved, StoredAdapter):
        if options.save_as or not options.merge:
            raise UserError("--save_as and --no-merge are for adapters. Name one with --peft_method")
        model = saved.load()
    elif options.merge:
        model = saved.merged()
    elif isinstance(saved.adapter, LoRA):
        adapted = saved.load()
        unmerged = UnmergedLoRA(adapted, saved.adapter, options.shell)
        model = XiheForCausalLM.from_state_dict(adapted.config, plain_weights(adapted, merge=False))
    else:
        saved.adapter.check_mergeable()
        raise UserError("--no-merge is for LoRA and QLoRA, since vLLM mounts nothing else. Leave it out")

    if isinstance(saved, StoredAdapter) and options.save_as:
        role = saved.base.as_role(options.save_as)
        description = Description(model.config, saved.tokenizer(), saved.facts())
        with role.storing(model.state_dict(), description):
            Seen.by(saved.run_dir).write(role.run_dir)
        print(f"Merged {saved.label} into {role.weights_path}")
        if not options.output_path:
            return role.weights_path
    dtype = options.dtype or ("float32" if isinstance(saved, StoredAdapter) else saved.stored_dtype())
    if options.shell == "gguf":
        from xihe.convert.gguf.folder import export_gguf

        folder = options.output_path or saved.save_dir / f"{saved.label}-GGUF"
        check = f"Read back and compared with the native model: {export_gguf(model, saved, folder, dtype)}"
    else:
        folder = options.output_path or saved.save_dir / f"{saved.label}-HF"
        agreement = export(model, saved, folder, options.shell, dtype, unmerged)
        rounded = "" if options.dtype in (None, "float32") else f" rounded to {options.dtype}"
        check = f"Reloaded and compared with the native model{rounded}: {agreement}"
    print(f"Exported {saved.label} to {folder}\n{check}")
    return folder


if __name__ == "__main__":
    run(main, Options)
