"""One side of the decode comparison: answer the same prompt greedily, again and again, with a log line each time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import DEVICE_HELP, choose_device
from xihe.base.flags import option
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import ModelOptions, find_role

PROMPT = list(range(300, 316))
NEW_TOKENS = 128


@dataclass(kw_only=True)
class Options(ModelOptions):
    peer: bool = option(False, "use transformers' generate")
    answers: int = option(1, "how many", at_least=1)
    device: str = option("auto", DEVICE_HELP)


def ours(source: Checkpoint, device_name: str) -> Callable[[], list[int]]:
    model = source.load().to(choose_device(device_name))
    decoding = Decoding(decode_strategy="greedy", max_new_tokens=NEW_TOKENS)
    return lambda: generate(model, [PROMPT], decoding, stop_ids=())[0].tokens


def peer(source: Checkpoint, device_name: str) -> Callable[[], list[int]]:
    from benchmarks.peers.models import stock_device, stock_with_weights

    device = stock_device(device_name)
    model, prompt = stock_with_weights(source, eos_token_id=None).to(device).eval(), torch.tensor([PROMPT]).to(device)
    return lambda: model.generate(prompt, do_sample=False, max_new_tokens=NEW_TOKENS)[0, len(PROMPT) :].tolist()


def main(options: Options) -> None:
    source = find_role(options.save_dir, options.model_name, None)
    answer = (peer if options.peer else ours)(source, options.device)
    for number in range(1, options.answers + 1):
        log(f"step {number}  tokens {answer()}")


if __name__ == "__main__":
    run(main, Options)
