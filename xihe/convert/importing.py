"""A Hugging Face model, or a peft LoRA on it, as native weights that have been compared with transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from xihe.adapters.lora import LoRA
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.convert.families import find_family, from_hf_config, from_hf_tensors
from xihe.convert.peft_lora import attach_peft_lora
from xihe.convert.source import ADAPTER_CONFIG, Source, opening
from xihe.convert.tokenizer import from_transformers
from xihe.convert.verify import TEXTS, compare_logits, compare_tokens, probe, reload
from xihe.data.records import BadRow
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheConfig, XiheForCausalLM
from xihe.store.artifact import Description, RoleFacts
from xihe.store.weights import trained_weights

MAX_CONTEXT = 32768  # the limit of --max_seq_len


@contextmanager
def _refusing(source: Source) -> Iterator[None]:
    try:
        yield
    except (ValueError, BadRow) as reason:
        raise UserError(f"{source.name} cannot be imported: {reason}") from None


def _read_config(source: Source) -> XiheConfig:
    find_family(source.read("config.json"))  # first, so that transformers is never asked for a class with remote code
    with opening(str(source.folder)):
        filled = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    return from_hf_config(filled.to_dict())


def _read_tokenizer(source: Source, chat: bool | None) -> tuple[Tokenizer, bool]:
    """tokenizer.json is what the model was trained with. AutoTokenizer may rebuild it in another way."""
    folder, has_file = source.folder, (source.folder / "tokenizer.json").exists()
    if not has_file and not any((folder / name).exists() for name in ("tokenizer.model", "vocab.json")):
        raise ValueError("it has no tokenizer.json")
    if (folder / "tokenizer_config.json").exists() and "auto_map" in source.read("tokenizer_config.json"):
        raise ValueError("its tokenizer brings remote code (auto_map), which Xihe never runs")
    with opening(str(folder)):
        auto = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder) if has_file else auto
        for name in auto.special_tokens_map.keys() - theirs.special_tokens_map.keys():  # the class's defaults
            if auto.special_tokens_map[name] in theirs.get_added_vocab():
                setattr(theirs, name, auto.special_tokens_map[name])
    settings = "generation_config.json" if (folder / "generation_config.json").exists() else "config.json"
    tokenizer, is_chat = from_transformers(theirs, source.read(settings).get("eos_token_id"), chat)
    compare_tokens(theirs, tokenizer, is_chat)
    if is_chat and (reason := tokenizer.template.why_not_trainable):
        log(f"This model can chat, but cannot be tuned on chats: its template {reason}.")
    if any(auto.encode(text) != theirs.encode(text) for text in TEXTS):
        log(f"Xihe follows tokenizer.json. This transformers' {type(auto).__name__} splits a few texts otherwise.")
    return tokenizer, is_chat


@dataclass
class Imported:
    description: Description
    weights: dict[str, Tensor]  # in their stored precision
    logit_difference: float
    lora: LoRA | None = None
    lora_weights: dict[str, Tensor] | None = None


def _native(config: XiheConfig, weights: dict[str, Tensor]) -> XiheForCausalLM:
    """It computes in fp32 from the stored matrices, without a copy of them."""
    try:
        return XiheForCausalLM.from_state_dict(config, {n: w.float() if w.ndim == 1 else w for n, w in weights.items()})
    except RuntimeError as error:
        raise ValueError(f"its tensors do not fit its config: {' '.join(str(error).split())[:300]}") from None


@torch.no_grad()
def read_model(source: Source, adapter: Source | None = None, chat: bool | None = None) -> Imported:
    with _refusing(source):
        config = _read_config(source)
        tokenizer, is_chat = _read_tokenizer(source, chat)
        if (padding := config.vocab_size - tokenizer.vocab_size) < 0:
            raise ValueError(f"its tokenizer has {tokenizer.vocab_size:,} tokens, but it embeds {config.vocab_size:,}")
        context = min(config.max_position_embeddings, MAX_CONTEXT)
        config, weights = from_hf_tensors(replace(config, vocab_padding=padding), source.tensors())
        if not tokenizer.chat_format:  # Xihe's own export, which gave its trained length as the limit
            config = replace(config, max_position_embeddings=XiheConfig.max_position_embeddings)
        native = _native(config, weights)

    log("Comparing with transformers")
    dtypes = {weight.dtype for weight in weights.values()}
    theirs: Any = reload(source.folder, stored=dtypes.pop() if len(dtypes) == 1 and not adapter else torch.float32)
    ids = probe(tokenizer, context)
    facts = RoleFacts(is_chat, context, config.rope_theta, source.describe(), config.yarn)
    imported = Imported(Description(config, tokenizer, facts), weights, compare_logits(theirs, native, ids))
    if adapter:
        from peft import PeftModel

        with _refusing(adapter):
            if chat is not False and adapter.chat_template() not in (None, tokenizer.format.template):
                raise ValueError(
                    "its folder has a chat template that its base would not be given. If it is the base's own, add "
                    "--chat. Otherwise merge it with peft, and import the result with the adapter's tokenizer"
                )
            imported.lora, adapted = attach_peft_lora(
                native, tokenizer, adapter.read(ADAPTER_CONFIG), adapter.tensors()
            )
        with opening(str(adapter.folder)):
            theirs = PeftModel.from_pretrained(theirs, adapter.folder, torch_device="cpu")
        imported.logit_difference = compare_logits(theirs, adapted, ids)
        imported.lora_weights = {name: weight.detach() for name, weight in trained_weights(adapted).items()}
    return imported
