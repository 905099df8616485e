"""A tokenizer as the files that transformers, vLLM and --tokenizer_path read."""

import json
from pathlib import Path

from xihe.base.files import write_json, write_text
from xihe.data.tokenizer import END_OF_TEXT, TURN_END, Tokenizer

CHAT_TEMPLATE = Path(__file__).with_name("chat_template.jinja").read_text(encoding="utf-8")


def end_token_id(tokenizer: Tokenizer, chat: bool) -> int:
    return tokenizer.turn_end if chat else tokenizer.end_of_text


def write_tokenizer(tokenizer: Tokenizer, folder: Path, chat: bool = True) -> None:
    # We apply no truncation, padding or added start token, so other engines must not either.
    definition = json.loads(tokenizer.definition) | {"truncation": None, "padding": None, "post_processor": None}
    write_text(folder / "tokenizer.json", json.dumps(definition, ensure_ascii=False, separators=(",", ":")) + "\n")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # or a Qwen2-MoE folder gets Qwen's normalizer, and other ids
        "eos_token": TURN_END if chat else END_OF_TEXT,
        "pad_token": END_OF_TEXT,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", settings)
