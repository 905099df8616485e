"""One side of a decoding comparison: answer a batch of new prompts, again and again, with a log line each time."""

import json
import random
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import torch

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import DEVICE_HELP, choose_device
from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.inference.fused import for_decoding
from xihe.inference.generate import generate
from xihe.inference.products import DTYPE_HELP, DecodingDType, foreign_dtype
from xihe.inference.sampling import Decoding
from xihe.store.find import ModelOptions, find_role

Side = Callable[[list[list[int]]], int]  # answers the prompts, and returns how many tokens it made


@dataclass(kw_only=True)
class Options(ModelOptions):
    peer: bool = option(False, "use transformers' generate")
    gguf: Path | None = option(None, "or llama.cpp, on this file")
    program: str = option("llama-batched-bench", "its benchmark")
    address: str | None = option(None, "or the serve.py at this host and port")
    stream: bool = option(False, "have that server stream its answers")
    streams: int = option(1, "prompts at a time", at_least=1)
    prompt_tokens: int = option(16, "in each", at_least=1)
    new_tokens: int = option(48, "in each answer", at_least=1)
    temperature: float = option(0.0, "0 is greedy", at_least=0)
    turns: int = option(1, "how many batches", at_least=1)
    device: str = option("auto", DEVICE_HELP)
    dtype: DecodingDType = option("auto", DTYPE_HELP)


def ours(options: Options) -> Side:
    model = for_decoding(find_role(options.save_dir, None, None).load(), choose_device(options.device), options.dtype)
    decoding = Decoding(temperature=options.temperature, max_new_tokens=options.new_tokens)
    return lambda prompts: sum(len(reply.tokens) for reply in generate(model, prompts, decoding, stop_ids=()))


def peer(options: Options) -> Side:
    from benchmarks.peers.models import stock_device, stock_with_weights

    device = stock_device(options.device)
    model = stock_with_weights(find_role(options.save_dir, None, None), eos_token_id=None)
    model = model.to(device, foreign_dtype(options.dtype, device)).eval()

    def answer(prompts: list[list[int]]) -> int:
        ids = torch.tensor(prompts).to(device)
        return model.generate(ids, do_sample=False, max_new_tokens=options.new_tokens).cpu().numel() - ids.numel()

    return answer


def over_http(options: Options) -> Side:
    def ask(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": options.new_tokens, "temperature": options.temperature}
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if options.stream else {}
        with closing(HTTPConnection(str(options.address))) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body | streaming))
            text = connection.getresponse().read().decode()
        last = json.loads(text.split("data: ")[-2] if text.startswith("data: ") else text)
        if "error" in last:
            raise UserError(last["error"]["message"])
        return last["usage"]["completion_tokens"]

    clients = ThreadPoolExecutor(options.streams)
    return lambda prompts: sum(clients.map(ask, prompts))


def llama_cpp_rate(options: Options) -> float:
    """By llama.cpp's own benchmark, after a batch of one to warm up. It picks no tokens, which is in its favour."""
    length = options.prompt_tokens + options.new_tokens
    flags = {"-m": options.gguf, "-t": torch.get_num_threads(), "-c": options.streams * length, "-fa": "on"}
    flags |= {"-npp": options.prompt_tokens, "-ntg": options.new_tokens, "-npl": f"1,{options.streams}"}
    command = [
        options.program,
        *(str(word) for flag in flags.items() for word in flag),
        "--output-format",
        "jsonl",
    ]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.split("\n")
    seconds = json.loads([line for line in lines if line.startswith("{")][-1])["t"]
    return options.streams * options.new_tokens / seconds


def main(options: Options) -> None:
    answer = None if options.gguf else (over_http if options.address else peer if options.peer else ours)(options)
    chance = random.Random(f"{options.streams} {options.stream}")  # a server must not have seen a prompt before
    for turn in range(1, options.turns + 1):
        prompts = [chance.choices(range(3, 6400), k=options.prompt_tokens) for _ in range(options.streams)]
        began = time.perf_counter()
        rate = answer(prompts) / (time.perf_counter() - began) if answer else llama_cpp_rate(options)
        log(f"step {turn}  rate {rate}")
        time.sleep(0.2)  # the pause for the other sides must come now, and not inside the next timing


if __name__ == "__main__":
    run(main, Options)
