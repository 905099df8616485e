"""An epoch of LoRA or full SFT on a pretrained model and short real chats, against trl and another checkout of Xihe."""

import random
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import import_model
from benchmarks.figures import OURS, Figure
from benchmarks.setting import Setting
from benchmarks.turns import in_turns
from xihe.base.errors import UserError
from xihe.base.files import read_json, write_json, write_jsonl
from xihe.data.fields import Fields, field_names
from xihe.data.layouts import parse_record
from xihe.data.reader import read_records
from xihe.data.records import Chat, Turn
from xihe.dataset import load_data
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_role

BATCH = 32
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # the turn that SmolLM2's template adds
_SINCE_VERSION_1 = ("head_dim", "qkv_bias", "qk_norm", "tie_word_embeddings", "rope_scaling", "vocab_padding")


def store_model(model_path: str, folder: Path) -> Checkpoint:
    """In format version 1, which every Xihe opens. It has no template, so that all sides read the same plain ChatML."""
    with redirect_stdout(sys.stderr):
        import_model.main(import_model.Options(model_path=model_path, save_dir=folder, save_as="Instruct"))
    role = find_role(folder, None, "Instruct")
    config, stored = role.config(), read_json(role.config_path)
    kept = {key: value for key, value in stored.items() if key not in (*_SINCE_VERSION_1, "chat_format")}
    del kept["roles"]["Instruct"]["source"]
    write_json(role.config_path, kept | {"format_version": 1})
    if role.config() != config:
        raise UserError(f"this comparison needs a plain Llama with tied embeddings, such as SmolLM2, not {model_path}")
    return role


def write_chats(setting: Setting, system: bool, folder: Path) -> Path:
    fields = Fields(field_names(setting.question_fields), field_names(setting.answer_field))
    records = read_records(Path(str(setting.table)), parse_record, fields=fields)
    chats = [record for record in records if isinstance(record, Chat)]
    if len(chats) < (count := BATCH * setting.updates):
        raise UserError(f"{setting.table} has {len(chats):,} chats, and --updates {setting.updates} needs {count:,}")
    opening = (Turn("system", SYSTEM),) * system
    rows = [replace(chat, turns=opening + chat.turns).as_row() for chat in random.Random(0).sample(chats, count)]
    write_jsonl(folder / "chats.jsonl", rows)
    return folder / "chats.jsonl"


def tune(stage: str, system: bool, setting: Setting, folder: Path) -> list[Figure]:
    """The sides make other batches of the same chats, so only whole epochs compare. The first update is left out."""
    role, path = store_model(setting.model_path, folder / "out"), write_chats(setting, system, folder)
    tokens = load_data([str(path)], role.tokenizer(), 512, "chat").summary()["tokens"]
    flags: dict[str, Any] = {"data_path": path, "save_dir": role.save_dir, "init_from": "Instruct", "val_ratio": 0}
    flags |= {"batch_size": BATCH, "log_interval": 1, "learning_rate": 1e-4}
    is_lora = stage == "lora_sft"
    name = "lora_name" if is_lora else "save_as"
    ours = setting.ours(stage, **flags, **{name: "Ours"}, optimizer="adamw")  # an imported model's default
    others = {"trl": setting.peer("full_sft", **flags, lora=is_lora)}
    if setting.baseline:
        own = {"save_dir": shutil.copytree(role.save_dir, folder / "baseline"), name: "Baseline"}  # it stays version 1
        others["baseline"] = [str(setting.baseline / f"{stage}.py"), *setting.flags(**flags | own)]
    work, figures = f"{stage}.py, {role.name}, {tokens / setting.updates / BATCH:.0f} tokens a chat", []
    for other, command in others.items():  # one at a time, since each may take many GB
        runners = in_turns({OURS: ours, other: command})
        rates = {who: [tokens / setting.updates / mean(runner.step_seconds(1))] for who, runner in runners.items()}
        notes = {who: f"{runner.peak_bytes / 1e9:.2f} GB" for who, runner in runners.items()}
        figures.append(Figure(work, "tokens/s", rates, notes))
    return figures
