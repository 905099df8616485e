"""Small random checkpoints of each pretrained family, made by transformers, with the real chat templates from trl."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

import xihe
from tests.support import CHATS
from train_tokenizer import SPLIT
from xihe.store.find import find_role

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
TEXT = [*(text for chat in CHATS for text in chat), "system user assistant the cat 2048 runs\n\n  12 It's helpful"] * 3
QWEN = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
LLAMA = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"]
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "max_position_embeddings": 1024, "rms_norm_eps": 1e-6}
ROPE = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 5e5}
# The template, the config's class and its own settings, the vocabulary's padding, and the tokens that stop it
FAMILIES = {
    "smollm2": ("smollm2", "LlamaConfig", {"tie_word_embeddings": True}, 0, ["<|im_end|>"]),
    "qwen2": ("qwen2_5", "Qwen2Config", {"tie_word_embeddings": True}, 37, ["<|im_end|>", "<|endoftext|>"]),
    "qwen3": ("qwen3", "Qwen3Config", {"head_dim": 32}, 37, ["<|im_end|>", "<|endoftext|>"]),
    "llama3": (
        "llama3_2",
        "LlamaConfig",
        {"tie_word_embeddings": True, "rope_parameters": ROPE},
        0,
        LLAMA[1::3] + LLAMA[5:],
    ),
    "tinyllama": ("tinyllama", "LlamaConfig", {}, 0, ["</s>"]),
}


def byte_level(family):
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    pattern = SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|") if family == "llama3" else SPLIT
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    steps = [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if family == "smollm2":
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(TEXT, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    bpe.add_special_tokens(LLAMA if family == "llama3" else QWEN)
    if family == "llama3":
        bpe.model.ignore_merges = True
    elif family != "smollm2":
        bpe.normalizer = normalizers.NFC()
        bpe.add_tokens(
            [
                tokenizers.AddedToken(f"<{tag}>", normalized=False)
                for tag in ("tool_call", "/tool_call", "think", "/think")
            ]
        )
    return bpe


def sentencepiece(space_first_only):
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = [line for text in TEXT for line in text.splitlines() if "龘" not in line]
    bpe.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(special_tokens=special, show_progress=False))
    model = json.loads(bpe.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    bpe.add_special_tokens(special[:3])
    if space_first_only:
        bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        bpe.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    bpe.decoder = decoders.Sequence(steps)
    return bpe


@cache
def their_tokenizer(family, space_first_only=False):
    template, *_, stops = FAMILIES[family]
    bpe = sentencepiece(space_first_only) if family == "tinyllama" else byte_level(family)
    named = {"eos_token": stops[-1] if family == "llama3" else stops[0]}
    if bos := {"llama3": LLAMA[0], "tinyllama": "<s>"}.get(family):
        named["bos_token"] = bos
        bpe.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, bpe.token_to_id(bos))])
    source = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=source, **named)


def write_checkpoint(family, folder, dtype=torch.float32, shard="1GB", tokenizer=None, **settings):
    """Every weight is random, biases and norms too."""
    _, config_class, own, padding, stops = FAMILIES[family]
    tokenizer = tokenizer or their_tokenizer(family)
    ids = {"eos_token_id": tokenizer.convert_tokens_to_ids(stops), "bos_token_id": tokenizer.bos_token_id}
    config = getattr(transformers, config_class)(vocab_size=len(tokenizer) + padding, **SHAPE | own | ids | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


def import_family(family, tmp_path, **settings):
    """The imported role, in tmp_path/out, of a checkpoint in tmp_path/Source."""
    xihe.import_model(model_path=write_checkpoint(family, tmp_path / "Source", **settings), save_dir=tmp_path / "out")
    return find_role(tmp_path / "out", "Source", None)


def load_theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
