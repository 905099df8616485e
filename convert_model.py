"""Export a model for transformers and vLLM, and check that the export computes the same."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from model import XiheForCausalLM
from xihe.checkpoint import RoleOptions
from xihe.cli import option, run
from xihe.export.folder import export
from xihe.export.shells import Shell


@dataclass(kw_only=True)
class Options(RoleOptions):
    transformers_path: Path | None = option(None, "folder to write (default: <name>-<role>-HF in --save_dir)")
    shell: Shell = option("auto", "auto is llama for Dense and qwen2moe for MoE; xihe needs trust_remote_code")
    dtype: Literal["float32", "bfloat16", "float16"] = option("float32", "precision of the stored weights")


def main(options: Options) -> None:
    checkpoint = options.checkpoint()
    folder = options.transformers_path or checkpoint.save_dir / f"{checkpoint.label}-HF"
    agreement = export(checkpoint.load(XiheForCausalLM.from_state), checkpoint, folder, options.shell, options.dtype)
    print(f"Exported {checkpoint.label} to {folder}")
    rounded = "" if options.dtype == "float32" else f" rounded to {options.dtype}"
    print(f"Reloaded and compared with the native model{rounded}: {agreement}")


if __name__ == "__main__":
    run(main, Options)
