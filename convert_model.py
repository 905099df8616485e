"""Export a model for transformers, vLLM or llama.cpp and check the export, or merge an adapter into its base."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from model import XiheForCausalLM
from xihe.adapters.lora import LoRA
from xihe.adapters.projections import plain_weights
from xihe.adapters.stored import StoredAdapter
from xihe.cli import option, run
from xihe.errors import UserError
from xihe.export.folder import export
from xihe.export.peft_lora import UnmergedLoRA
from xihe.export.shells import Shell
from xihe.result import Description
from xihe.selection import RoleOptions


@dataclass(kw_only=True)
class Options(RoleOptions):
    transformers_path: Path | None = option(None, "folder to write (default: <name>-<role>-HF or -GGUF in --save_dir)")
    shell: Literal[Shell, "gguf"] = option(
        "auto", "auto is llama for Dense and qwen2moe for MoE; xihe needs trust_remote_code; gguf is for llama.cpp"
    )
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] = option(
        "float32", "precision of the weights; q8_0 is GGUF's"
    )
    merge: bool = option(True, "merge the adapter; --no-merge exports a LoRA beside its base, in peft's format")
    save_as: str | None = option(None, "write the merged weights as this role, and export only to --transformers_path")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.save_as or not self.merge) and not (self.peft_method or self.adapter_path):
            raise UserError("--save_as and --no-merge are for adapters. Name one with --peft_method")
        if self.save_as and not self.merge:
            raise UserError("a role holds merged weights, so --save_as cannot go with --no-merge")
        if self.dtype == "q8_0" and self.shell != "gguf":
            raise UserError("only GGUF has q8_0. Add --shell gguf, or use --dtype float16")


def main(options: Options) -> None:
    saved, build, unmerged = options.checkpoint(), XiheForCausalLM.from_state, None
    if not isinstance(saved, StoredAdapter):
        model = saved.load(build)
    elif options.merge:
        model = build(*saved.merged(build))
    elif isinstance(saved.adapter, LoRA):
        adapted = saved.load(build)
        unmerged = UnmergedLoRA(adapted, saved.adapter, options.shell)
        model = build(vars(adapted.config), plain_weights(adapted, merge=False))
    else:
        saved.adapter.check_mergeable()
        raise UserError("--no-merge is for LoRA and QLoRA, since vLLM mounts nothing else. Leave it out")

    if isinstance(saved, StoredAdapter) and options.save_as:
        role = saved.base.as_role(options.save_as)
        role.store(
            model.state_dict(),
            Description(vars(model.config), saved.tokenizer(), saved.facts()),
            made_from=saved.run_dir,
        )
        print(f"Merged {saved.label} into {role.weights_path}")
        if not options.transformers_path:
            return
    if options.shell == "gguf":
        from xihe.export.gguf.folder import export_gguf

        folder = options.transformers_path or saved.save_dir / f"{saved.label}-GGUF"
        check = f"Read back and compared with the native model: {export_gguf(model, saved, folder, options.dtype)}"
    else:
        folder = options.transformers_path or saved.save_dir / f"{saved.label}-HF"
        agreement = export(model, saved, folder, options.shell, options.dtype, unmerged)
        rounded = "" if options.dtype == "float32" else f" rounded to {options.dtype}"
        check = f"Reloaded and compared with the native model{rounded}: {agreement}"
    print(f"Exported {saved.label} to {folder}\n{check}")


if __name__ == "__main__":
    run(main, Options)
