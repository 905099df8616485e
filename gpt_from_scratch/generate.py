"""Generating an answer, one token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpt_from_scratch.backend import choose_backend, to_numpy
from gpt_from_scratch.chats import encode_prompt
from gpt_from_scratch.checkpoint import Checkpoint
from gpt_from_scratch.corpus import read_tokenizer
from gpt_from_scratch.flags import DeviceFlags
from gpt_from_scratch.model import GPT
from gpt_from_scratch.tokenizer import BOS, EOS, PAD, UNK, Tokenizer
from xihe.base.flags import REQUIRED, option
from xihe.data.records import Turn


@dataclass(kw_only=True)
class AnswerFlags(DeviceFlags):
    checkpoint: Path = option(REQUIRED, "a best.npz or latest.npz")
    data_dir: Path | None = option(None, "check that this prepared folder has the checkpoint's tokenizer")
    max_new_tokens: int = option(140, "maximum tokens in an answer", at_least=1)
    temperature: float = option(None, "higher is more random (default: 0, greedy; 0.7 with --top-k)", at_least=0)
    top_k: int = option(0, "sample among the k likeliest tokens; 0 for all", at_least=0)
    seed: int | None = option(None, "makes sampling repeatable", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is None:
            self.temperature = 0.7 if self.top_k else 0.0


class Answer(NamedTuple):
    text: str
    stopped: bool  # by its own <eos>, and not by the limit


def load_model(flags: AnswerFlags) -> tuple[GPT, Tokenizer]:
    checkpoint = Checkpoint.load(flags.checkpoint)
    if flags.data_dir:
        checkpoint.check_tokenizer(read_tokenizer(flags.data_dir / "tokenizer.json"), flags.data_dir)
    return GPT(checkpoint.config, checkpoint.params, choose_backend(flags.device, flags.tf32)), checkpoint.tokenizer


def sample_token(logits: np.ndarray, temperature: float, top_k: int, rng: np.random.Generator) -> int:
    logits = logits.astype(np.float64)
    logits[[PAD, UNK, BOS]] = -np.inf  # these are not text
    if temperature == 0:
        return int(logits.argmax())
    candidates = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[candidates] - logits.max()) / temperature)
    return int(rng.choice(candidates, p=weights / weights.sum()))


def answer(model: GPT, tokenizer: Tokenizer, turns: Sequence[Turn], flags: AnswerFlags) -> Answer:
    rng, seq_len = np.random.default_rng(flags.seed), model.config.seq_len
    prompt, generated = encode_prompt(tokenizer, turns), list[int]()
    cache, new_tokens = model.new_cache(), prompt[-seq_len:]
    while len(generated) < flags.max_new_tokens:
        token = sample_token(to_numpy(model.next_logits(new_tokens, cache)), flags.temperature, flags.top_k, rng)
        if token == EOS:
            return Answer(tokenizer.decode(generated), stopped=True)
        generated.append(token)
        new_tokens = [token]
        if cache[0].length == seq_len:
            # Cached keys depend on absolute positions, so the cache cannot slide. Rebuild it from the newer half.
            cache, new_tokens = model.new_cache(), (prompt + generated)[-(seq_len // 2) :]
    return Answer(tokenizer.decode(generated), stopped=False)
