"""A tokenizer as GGUF metadata. The file holds tokens and merges, but only a name for how text is split."""

import json
import re
from typing import Any

import tokenizers
from gguf import TokenType

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.convert.tokenizer import bos_token_id, end_token_id
from xihe.data.records import Turn
from xihe.data.tokenizer import BYTE_OF, Tokenizer

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
_WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def _by_pattern(digits: str) -> list[dict[str, Any]]:
    pattern = {"Regex": _WORDS.replace("DIGITS", digits)}
    return [
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
        _GPT_2 | {"use_regex": False},
    ]


# llama.cpp's name for each split of a byte-level BPE
_SPLITS = {
    "qwen2": _by_pattern(r"\p{N}"),
    "llama-bpe": _by_pattern(r"\p{N}{1,3}"),
    "smollm": [{"type": "Digits", "individual_digits": True}, _GPT_2],
    "gpt-2": [_GPT_2],
}
# The spellings of SentencePiece, and which texts get a space in front: the first, or each after a control token too
_SPACES = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
_METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
_SPACE_BEFORE = {"each": _SPACES, "first": [_METASPACE | {"prepend_scheme": "first"}]}


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Of a normalizer or a pre-tokenizer, without the offsets, which change no token."""
    steps = stage.get("pretokenizers", stage.get("normalizers", [stage])) if stage else []
    return [{key: value for key, value in step.items() if key != "trim_offsets"} for step in steps]


def _refuse(differences: dict[str, Any], definition: dict[str, Any]) -> None:
    """llama.cpp would load such a tokenizer without a word, and feed the model tokens that it never saw."""
    bpe, added = definition["model"], definition["added_tokens"]
    variants = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    differences["is not plain BPE"] = (
        differences.get("is not plain BPE") or not bpe.get("merges") or any(bpe.get(name) for name in variants)
    )
    differences["has added tokens that depend on the spaces around them"] = any(
        token["lstrip"] or token["rstrip"] or token["single_word"] for token in added
    )
    if found := [difference for difference, holds in differences.items() if holds]:
        raise UserError(
            f"llama.cpp would give other token ids, because this model's tokenizer {' and '.join(found)}.\n"
            "Use --shell auto, or pretrain with the built-in tokenizer or one from train_tokenizer.py"
        )


def _byte_level(definition: dict[str, Any], is_pretrained: bool) -> dict[str, Any]:
    bpe, normalizer = definition["model"], _steps(definition["normalizer"])
    split = next((name for name, steps in _SPLITS.items() if steps == _steps(definition["pre_tokenizer"])), None)
    if is_qwens := is_pretrained and normalizer == [{"type": "NFC"}]:
        log("llama.cpp does not apply this tokenizer's NFC. Send it text in NFC, as nearly all typed text is.")
    differences = {
        "has a normalizer": normalizer and not is_qwens,
        f"splits by none of the patterns {', '.join(_SPLITS)}": split is None,
        "is not plain BPE": bool(bpe.get("ignore_merges")) != (split == "llama-bpe"),
        "lacks a token for some bytes": not is_pretrained and any(byte not in bpe["vocab"] for byte in BYTE_OF),
    }
    _refuse(differences, definition)
    return {"model": "gpt2", "pre": split, "merges": [" ".join(pair) for pair in bpe["merges"]]}


def _sentencepiece(definition: dict[str, Any], tokens: list[str], chat: bool) -> dict[str, Any]:
    """llama.cpp merges by each token's score, so a token scores by the rank of its first merge."""
    steps = _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"])
    before = next((name for name, known in _SPACE_BEFORE.items() if known == steps), None)
    _refuse({"is not spelled as Llama 2's": not (before and definition["model"].get("byte_fallback"))}, definition)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(definition["model"]["merges"])))}
    scores = [-float(ranks.get(token, 1 << 24)) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": before == "each" or not chat}


def vocabulary(tokenizer: Tokenizer, size: int, chat: bool) -> dict[str, Any]:
    """`size` is the model's, which may be padded past the tokenizer's."""
    definition = json.loads(tokenizers.Tokenizer.from_str(tokenizer.definition).to_str())  # every setting spelled out
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for token, index in tokenizer.token_map().items():
        is_byte = not tokenizer.is_byte_level and re.fullmatch("<0x..>", token)
        tokens[index], types[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    # A CONTROL token is left out of the answer; a USER_DEFINED one, such as <tool_call>, stays for the parsers.
    for token in definition["added_tokens"]:
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if tokenizer.is_byte_level:
        settings = _byte_level(definition, is_pretrained=tokenizer.chat_format is not None)
    else:
        settings = _sentencepiece(definition, tokens, chat)
    opening = tokenizer.format.opening
    settings |= {
        "tokens": tokens,
        "token_type": [int(kind) for kind in types],
        "bos_token_id": bos_token_id(tokenizer),
        "add_bos_token": bool(opening) and not chat,  # a template writes its own
        "eos_token_id": end_token_id(tokenizer, chat),
        "eot_token_id": end_token_id(tokenizer, chat=True),
        "padding_token_id": tokenizer.end_of_text,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    if not chat:  # llama.cpp starts a chat if it finds a template
        return metadata
    return metadata | {"tokenizer.chat_template": leading_space(tokenizer, metadata) + tokenizer.format.template}


def leading_space(tokenizer: Tokenizer, metadata: dict[str, Any]) -> str:
    """llama.cpp cannot put SentencePiece's space before the first text alone, so there the template writes it."""
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        return ""
    first = tokenizer.chat_prompt([Turn("user", "Hi")])[0]
    return "" if first in tokenizer.special.values() else '{{ " " }}'
