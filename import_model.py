"""Import a pretrained Llama, Qwen2 or Qwen3 model, a Xihe export, or a peft LoRA, for every other command to use."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from xihe.adapters.qlora import QLoRA
from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.flags import REQUIRED, option
from xihe.convert.source import Source, base_of
from xihe.store.adapter import NewAdapter
from xihe.store.artifact import IMPORTED, check_name, short_name
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import ModelOptions
from xihe.store.peft_metadata import base_fingerprint, read_peft_metadata
from xihe.store.weights import weights_fingerprint


@dataclass(kw_only=True)
class Options(ModelOptions):
    model_path: str = option(REQUIRED, "a folder or hub name: of a model, or of a peft LoRA, which brings its base")
    revision: str | None = option(None, "for a hub name: a branch, tag or commit (default: main)")
    model_name: str | None = option(None, "a name for the model (default: the folder's or the repository's)")
    save_as: str = option(IMPORTED, "role to write")
    chat: bool | None = option(
        None, "whether it answers chats (default: if it stops where its template ends an answer)"
    )
    adapter_path: str | None = option(None, "a peft LoRA on that model, if the base that it names is not at hand")
    adapter_name: str = option("Imported", "a name for the adapter")


def find_sources(options: Options) -> tuple[Source, Source | None]:
    """The model, and the adapter if there is one."""
    source = Source.find(options.model_path, options.revision)
    if options.adapter_path:
        return source, Source.find(options.adapter_path)
    if not source.is_adapter:
        return source, None
    try:
        return Source.find(base_of(source.folder)), source
    except UserError as error:
        raise UserError(
            f"{error}\nName the base yourself: --model_path BASE --adapter_path {options.model_path}"
        ) from None


def main(options: Options) -> Path:
    source, adapter = find_sources(options)
    role = Checkpoint(options.save_dir, options.model_name or short_name(source.name), options.save_as)
    for name in (role.name, role.role, options.adapter_name):
        check_name(name)
    from xihe.convert.importing import read_model  # imports transformers

    imported = read_model(source, adapter, options.chat)
    metadata = read_peft_metadata(adapter.folder) if adapter else {}
    if (wanted := metadata.get("base_fingerprint")) and wanted != base_fingerprint(source.folder):
        raise UserError(f"{source.name} does not hold the weights that this adapter was trained on")
    description, facts = imported.description, imported.description.facts
    if role.holds(imported.weights, description):
        log(f"{role.weights_path} already holds these weights")
    else:
        role.store(imported.weights, description)
    path, kind = role.weights_path, "a chat model" if facts.chat else "a base model, which SFT gives a chat format"
    parameters = sum(weight.numel() for weight in imported.weights.values())
    print(f"Imported {source.name} as {path}: {kind}, {parameters:,} parameters")
    if imported.lora and imported.lora_weights:
        lora = QLoRA(**asdict(imported.lora)) if metadata.get("four_bit") else imported.lora
        target = NewAdapter.on(role, lora, options.adapter_name, weights_fingerprint(imported.weights))
        is_chat = facts.chat or "four_bit" in metadata  # peft_sft.py writes that key, and trains on chats
        target.store(imported.lora_weights, description._replace(facts=replace(facts, chat=is_chat)))
        print(f"Imported its adapter as {(path := target.weights_path)}")
    print(f"Licence: {(facts.source or {}).get('license') or 'not stated in its README.md'}")
    print(f"Compared with transformers: same token ids and chats; logits differ by {imported.logit_difference:.1e}")
    return path


if __name__ == "__main__":
    run(main, Options)
