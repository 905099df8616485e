"""A tokenizer as GGUF metadata. The file holds tokens and merges, but only a name for how text is split."""

import json
from typing import Any

import tokenizers
from gguf import TokenType

from xihe.base.errors import UserError
from xihe.convert.tokenizer import CHAT_TEMPLATE, end_token_id
from xihe.data.tokenizer import BYTE_OF, Tokenizer


def _definition(tokenizer: Tokenizer) -> dict[str, Any]:
    """As today's `tokenizers` writes it: every setting spelled out, and merges as pairs."""
    return json.loads(tokenizers.Tokenizer.from_str(tokenizer.definition).to_str())


def _split(definition: dict[str, Any]) -> list[dict[str, Any]]:
    steps = (definition["pre_tokenizer"] or {}).get("pretokenizers", [])
    return [step | {"trim_offsets": None} for step in steps]  # offsets change no token


def _refuse_another_split(definition: dict[str, Any]) -> None:
    """llama.cpp would load such a tokenizer without a word, and feed the model tokens that it never saw."""
    bpe, added = definition["model"], definition["added_tokens"]
    variants = ("dropout", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    differences = {
        "has a normalizer": definition["normalizer"],
        "does not split by the qwen2 pattern": _split(definition) != _split(_definition(Tokenizer.load())),
        "is not plain BPE": not bpe.get("merges") or any(bpe.get(name) for name in variants),
        "lacks a token for some bytes": any(byte not in bpe["vocab"] for byte in BYTE_OF),
        "has added tokens that depend on the spaces around them": any(
            token["lstrip"] or token["rstrip"] or token["single_word"] for token in added
        ),
    }
    if found := [difference for difference, holds in differences.items() if holds]:
        raise UserError(
            f"llama.cpp would give other token ids, because this model's tokenizer {' and '.join(found)}.\n"
            "Use --shell auto, or pretrain with the built-in tokenizer or one from train_tokenizer.py"
        )


def vocabulary(tokenizer: Tokenizer, chat: bool) -> dict[str, Any]:
    definition = _definition(tokenizer)
    _refuse_another_split(definition)
    # A CONTROL token is left out of the answer; a USER_DEFINED one, such as <tool_call>, stays for the parsers.
    types = [TokenType.NORMAL] * tokenizer.vocab_size
    for token in definition["added_tokens"]:
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    ids = tokenizer.token_map()
    return {
        "tokenizer.ggml.model": "gpt2",  # byte-level BPE
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.__getitem__),
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in definition["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.end_of_text,
        "tokenizer.ggml.add_bos_token": not chat,  # as in training, it opens a document and never a chat
        "tokenizer.ggml.eos_token_id": end_token_id(tokenizer, chat),
        "tokenizer.ggml.eot_token_id": tokenizer.turn_end,
        "tokenizer.ggml.padding_token_id": tokenizer.end_of_text,
    } | ({"tokenizer.chat_template": CHAT_TEMPLATE} if chat else {})  # llama.cpp starts a chat if it finds one
