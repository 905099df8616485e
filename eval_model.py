"""Measure a model's loss, perplexity and bits per byte on a file, and on pairs its preference accuracy."""

import json
import math
from dataclasses import dataclass

import numpy as np
import torch

from dataset import Dataset, Pairs, load_data
from model import XiheForCausalLM
from xihe.checkpoint import Checkpoint
from xihe.cli import option, run
from xihe.console import log
from xihe.data.cache import TokenFile
from xihe.data.options import DataOptions
from xihe.data.sources import find_files
from xihe.devices import DEVICE_HELP, choose_device
from xihe.errors import UserError
from xihe.evaluation.loss import measure
from xihe.evaluation.preference import preference_scores
from xihe.interfaces import LanguageModel
from xihe.preference.objective import PAIR_LENGTH
from xihe.preference.scores import score
from xihe.selection import RoleOptions, Saved
from xihe.tokenizer import Tokenizer
from xihe.training.objective import next_token_loss


@dataclass(kw_only=True)
class Options(RoleOptions, DataOptions):
    max_seq_len: int | None = option(
        None, "tokens per sample (default: as trained; 1024 for pairs)", at_least=1, at_most=32768
    )
    reference: str | None = option(None, "on pairs, also score what was gained since this role, as DPO does")
    batch_size: int = option(8, "samples per batch; the result does not depend on it", at_least=1)
    device: str = option("auto", DEVICE_HELP)
    json: bool = option(False, "print one JSON object")


def target_bytes(data: Dataset, tokenizer: Tokenizer) -> int:
    """The UTF-8 size of the text that is scored. An end token is scored, but adds no bytes."""
    sizes = np.array([len(text) for text in tokenizer.token_bytes])
    return sum(int(sizes[tokens[is_target]].sum()) for tokens, is_target in map(data.__getitem__, range(len(data))))


def measure_pairs(model: LanguageModel, pairs: Pairs, checkpoint: Saved, options: Options) -> dict[str, float]:
    """The loss is that of the chosen answers."""
    rows = range(len(pairs))
    batches = [rows[start : start + options.batch_size] for start in rows[:: options.batch_size]]
    reference = None
    if options.reference:
        name = checkpoint.name if isinstance(checkpoint, Checkpoint) else checkpoint.base.name
        before = Checkpoint.find(options.save_dir, name, options.reference).load(XiheForCausalLM.from_state)
        reference = score(before.to(choose_device(options.device)), pairs, batches).cpu()
    log_probs = score(model, pairs, batches).cpu()
    lengths = torch.tensor(np.stack([side.samples["targets"] for side in (pairs.chosen, pairs.rejected)]))
    return {"loss": -(log_probs[0].double().sum() / lengths[0].sum()).item()} | preference_scores(
        log_probs, lengths, reference
    )


def main(options: Options) -> None:
    checkpoint = options.checkpoint()
    tokenizer = checkpoint.tokenizer()
    model = checkpoint.load(XiheForCausalLM.from_state).to(choose_device(options.device))
    # Pairs have one default length whatever the role, so that scores before and after DPO are of the same pairs.
    of_pairs = TokenFile(find_files(options.data_path)[0], tokenizer, options.skip_bad_rows).kind == "pair"
    if options.reference and not of_pairs:
        raise UserError("--reference is for files of preference pairs")
    max_seq_len = options.max_seq_len or (PAIR_LENGTH if of_pairs else checkpoint.facts().max_seq_len)
    data = load_data(options.data_path, tokenizer, max_seq_len, skip_bad_rows=options.skip_bad_rows)
    log(f"Data: {data.describe()}")

    if isinstance(data, Pairs):
        scored, scores = data.chosen, measure_pairs(model, data, checkpoint, options)
    else:
        scored, scores = data, measure(model, data, next_token_loss, options.batch_size)
    if not (loss := scores["loss"]) < 700:  # nan too; past this, the perplexity overflows
        raise UserError(f"the loss is {loss:.4g}: the training of {checkpoint.label} has diverged")
    tokens, size = scored.summary()["supervised_tokens"], target_bytes(scored, tokenizer)
    scores |= {"perplexity": math.exp(loss), "bits_per_byte": loss * tokens / math.log(2) / size}
    if options.json:
        counts = {key: data.summary()[key] for key in ("kind", "samples", "truncated", "dropped", "skipped")}
        print(json.dumps({"model": checkpoint.label, **scores, "tokens": tokens, "bytes": size, **counts}))
    else:
        what = {"text": "text tokens", "chat": "answer tokens", "pair": f"chosen tokens, in {len(data):,} pairs"}
        print(f"{checkpoint.label} on {tokens:,} {what[data.kind]}")
        for name, value in scores.items():
            print(f"{name.replace('_', ' '):<16}{value:.4f}")


if __name__ == "__main__":
    run(main, Options)
