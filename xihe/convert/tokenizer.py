"""A tokenizer to and from the files that transformers, vLLM and --tokenizer_path read."""

import json
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from xihe.base.files import write_json, write_text
from xihe.data.chatml import CHATML_TEMPLATE
from xihe.data.template import PLAIN_TEMPLATE
from xihe.data.tokenizer import TURN_END, ChatFormat, Tokenizer

_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>")  # a chat model's eos_token ends a turn instead


def bos_token_id(tokenizer: Tokenizer) -> int:
    return tokenizer.special.get(tokenizer.format.named_tokens.get("bos_token", ""), tokenizer.end_of_text)


def end_token_id(tokenizer: Tokenizer, chat: bool) -> int:
    answer_end = tokenizer.template.answer_end if chat else None
    return tokenizer.special[answer_end] if answer_end else tokenizer.end_of_text


def write_tokenizer(tokenizer: Tokenizer, folder: Path, chat: bool = True) -> None:
    # We apply no truncation or padding, and ChatML has no start token, so other engines must add none either.
    unused = ["truncation", "padding", *([] if tokenizer.chat_format else ["post_processor"])]
    definition = json.loads(tokenizer.definition) | dict.fromkeys(unused)
    write_text(folder / "tokenizer.json", json.dumps(definition, ensure_ascii=False, separators=(",", ":")) + "\n")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # or transformers would rebuild it as its family usually has it
        **tokenizer.format.named_tokens,
        **({} if chat else {"eos_token": tokenizer.token(tokenizer.end_of_text)}),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **({"chat_template": tokenizer.format.template} if chat or not tokenizer.chat_format else {}),
    }
    write_json(folder / "tokenizer_config.json", settings)


def from_transformers(theirs: Any, stop_ids: Any, chat: bool | None = None) -> tuple[Tokenizer, bool]:
    """Ours, from a transformers tokenizer and a config's eos_token_id; and whether the model answers chats.

    It does if it stops at the token that its template ends an answer with. Some base models carry a template too.
    """
    definition = theirs.backend_tokenizer.to_str()
    template = theirs.chat_template.get("default") if isinstance(theirs.chat_template, dict) else theirs.chat_template
    if template == CHATML_TEMPLATE:  # Xihe's own export
        definition = json.dumps(json.loads(definition) | {"post_processor": None}, ensure_ascii=False)
        return Tokenizer(definition), theirs.eos_token == TURN_END if chat is None else chat

    named = {name: token for name, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    stops = {*(stop_ids if isinstance(stop_ids, list) else [stop_ids]), theirs.eos_token_id} - {None}
    if not stops:
        raise ValueError("it names no token that ends a text (eos_token)")
    added = theirs.get_added_vocab()
    eos = min(stops) if theirs.eos_token_id is None else theirs.eos_token_id
    end = next((added[token] for token in _DOCUMENT_ENDS if token in added), eos)
    opening = [theirs.bos_token_id] if theirs.encode("a")[0] == theirs.bos_token_id else []
    own = ChatFormat(template or "", named, sorted({*stops, end}), end, opening)

    if template and chat is not False:
        tokenizer = Tokenizer(definition, own)
        answer_end = tokenizer.special.get(tokenizer.template.answer_end or "")
        if chat or answer_end is None or answer_end in stops:
            day = date.today().isoformat() if "strftime_now" in template else None
            all_stops = sorted({*own.stop_ids, end if answer_end is None else answer_end})
            return Tokenizer(definition, replace(own, stop_ids=all_stops, training_day=day)), True
    if chat:
        raise ValueError("it has no chat template, so --chat cannot apply")
    template, named = "{{ bos_token }}" * bool(opening) + PLAIN_TEMPLATE, named | {"eos_token": theirs.decode([end])}
    return Tokenizer(definition, replace(own, template=template, named_tokens=named)), False
