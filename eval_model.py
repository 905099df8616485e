"""Measure a model's loss, perplexity and bits per byte on a file. In chats, only the answers count."""

import json
import math
from dataclasses import dataclass

import numpy as np

from dataset import Dataset
from model import XiheForCausalLM
from xihe.cli import option, run
from xihe.console import log
from xihe.data.options import DataOptions
from xihe.devices import DEVICE_HELP, choose_device
from xihe.errors import UserError
from xihe.evaluation.loss import mean_loss
from xihe.selection import RoleOptions
from xihe.tokenizer import Tokenizer
from xihe.training.objective import next_token_loss


@dataclass(kw_only=True)
class Options(RoleOptions, DataOptions):
    max_seq_len: int | None = option(None, "tokens per sample (default: as trained)", at_least=1, at_most=32768)
    batch_size: int = option(8, "samples per batch; the result does not depend on it", at_least=1)
    device: str = option("auto", DEVICE_HELP)
    json: bool = option(False, "print one JSON object")


def target_bytes(data: Dataset, tokenizer: Tokenizer) -> int:
    """The UTF-8 size of the text that is scored. An end token is scored, but adds no bytes."""
    sizes = np.array([len(text) for text in tokenizer.token_bytes])
    return sum(int(sizes[tokens[is_target]].sum()) for tokens, is_target in map(data.__getitem__, range(len(data))))


def main(options: Options) -> None:
    checkpoint = options.checkpoint()
    tokenizer = checkpoint.tokenizer()
    model = checkpoint.load(XiheForCausalLM.from_state).to(choose_device(options.device))
    max_seq_len = options.max_seq_len or checkpoint.facts().max_seq_len
    data = Dataset.load(options.data_path, tokenizer, max_seq_len, skip_bad_rows=options.skip_bad_rows)
    log(f"Data: {data.describe()}")

    loss = mean_loss(model, data, next_token_loss, options.batch_size)
    if not loss < 700:  # nan too; past this, the perplexity overflows
        raise UserError(f"the loss is {loss:.4g}: the training of {checkpoint.label} has diverged")
    summary, size = data.summary(), target_bytes(data, tokenizer)
    tokens = summary["supervised_tokens"]
    scores = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": loss * tokens / math.log(2) / size}
    if options.json:
        counts = {key: summary[key] for key in ("kind", "samples", "truncated", "dropped", "skipped")}
        print(json.dumps({"model": checkpoint.label, **scores, "tokens": tokens, "bytes": size, **counts}))
    else:
        print(f"{checkpoint.label} on {tokens:,} {'answer' if data.kind == 'chat' else 'text'} tokens")
        for name, value in scores.items():
            print(f"{name.replace('_', ' '):<14}{value:.4f}")


if __name__ == "__main__":
    run(main, Options)
