"""Write an export's folder, which appears only once it has been verified, and overwrites nothing."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from xihe import ROOT
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.files import atomic_group, sync_folder, write_json, write_text
from xihe.convert import sampling
from xihe.convert.card import CARD_MARK, model_card
from xihe.convert.families import Shell, choose_shell, to_hf_config, to_hf_tensors, write_safetensors
from xihe.convert.peft_lora import UnmergedLoRA
from xihe.convert.tokenizer import bos_token_id, end_token_id, write_tokenizer
from xihe.convert.verify import Agreement, verify
from xihe.model import XiheForCausalLM
from xihe.store.artifact import new_replaced_folder
from xihe.store.find import Saved


def _holds_an_export(folder: Path, save_dir: Path) -> bool:
    """False if `folder` is free. Anything else in the way is refused."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return False
    card = folder / "README.md"
    if not (card.is_file() and CARD_MARK.encode() in card.read_bytes()):
        raise UserError(f"{folder} holds something other than an export. Name a new or empty folder")
    if save_dir.resolve().is_relative_to(folder):
        raise UserError(f"{folder} holds the --save_dir. Name a new or empty folder")
    return True


@contextmanager
def export_draft(folder: Path, save_dir: Path) -> Iterator[Path]:
    """A folder to fill and check. Only if that succeeds does it become `folder`, and an earlier export move aside."""
    folder = folder.resolve()
    replacing = _holds_an_export(folder, save_dir)
    with ExitStack() as stack, atomic_group(folder) as drafts:
        (draft := drafts.of(folder)).mkdir()
        yield draft
        sync_folder(draft)
        if replacing:
            drafts.move_aside(folder, stack.enter_context(new_replaced_folder(save_dir)) / folder.name)
        elif folder.exists():
            folder.rmdir()
    if replacing:
        log(f"Moved the earlier export to {drafts.moves[folder]}")


def export(
    model: XiheForCausalLM,
    saved: Saved,
    folder: Path,
    wanted: Shell,
    dtype: str,
    unmerged: UnmergedLoRA | None = None,
) -> Agreement:
    """Rounds `model`'s weights to `dtype` in place, so that the check sees the conversion and not the rounding."""
    shell, folder = choose_shell(wanted, model.config), folder.resolve()
    tokenizer, facts = saved.tokenizer(), saved.facts()
    stored = getattr(torch, dtype)
    model.load_state_dict({name: tensor.to(stored) for name, tensor in model.state_dict().items()})
    tensors = {
        name: tensor.to(stored) for name, tensor in to_hf_tensors(shell, model.config, model.state_dict()).items()
    }

    with export_draft(folder, saved.save_dir) as draft:
        # No pad_token_id in config.json: transformers would freeze that token's embedding, and it opens documents.
        ids = {"bos_token_id": bos_token_id(tokenizer), "eos_token_id": end_token_id(tokenizer, facts.chat)}
        context = model.config.max_position_embeddings if saved.is_pretrained() else facts.max_seq_len
        write_json(draft / "config.json", to_hf_config(shell, model.config, context, dtype) | ids)
        stopping = {"eos_token_id": list(tokenizer.stop_ids), "pad_token_id": tokenizer.end_of_text}
        write_json(draft / "generation_config.json", ids | stopping | sampling.for_transformers())
        write_safetensors(tensors, draft / "model.safetensors")
        write_tokenizer(tokenizer, draft, facts.chat)
        if shell == "xihe":
            for source in (ROOT / "model.py", Path(__file__).with_name("modeling_xihe.py")):
                shutil.copy(source, draft)

        agreement = verify(draft, model, tokenizer, facts.max_seq_len, facts.chat, remote_code=shell == "xihe")
        if unmerged:
            unmerged.write(draft, folder)
            agreement = replace(agreement, with_adapter=unmerged.verify(draft, model, tokenizer, facts.max_seq_len))
        write_text(draft / "README.md", model_card(saved, model, shell, dtype, agreement))
    return agreement
