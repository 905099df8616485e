"""Send serve.py the same greedy requests one by one and then all at once, and compare the rates and the answers.

The weights are random, in the 106M shape by default. Rates count generated tokens over the whole time, which includes
reading the prompts.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.shapes import SHAPES, store_random_model
from xihe import ROOT
from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import DEVICE_HELP, choose_device, device_name
from xihe.base.errors import UserError
from xihe.base.flags import Flags, option
from xihe.model import XiheConfig
from xihe.serving.options import KEY_VARIABLE


@dataclass(kw_only=True)
class Options(Flags):
    hidden_size: int = option(768, "width", at_least=2)
    num_hidden_layers: int = option(16, "depth", at_least=1)
    num_attention_heads: int = option(12, "query heads", at_least=1)
    num_key_value_heads: int = option(4, "key and value heads", at_least=1)
    clients: int = option(32, "requests", at_least=1, at_most=256)
    max_new_tokens: int = option(40, "length of each answer", alias="max_tokens", at_least=1, at_most=1024)
    device: str = option("auto", DEVICE_HELP)


@contextmanager
def serving(folder: str, options: Options) -> Iterator[str]:
    """In a process of its own, as a user runs it. Yields its host and port."""
    flags = ["--save_dir", folder, "--port", "0", "--max_batch", str(options.clients), "--device", options.device]
    command, keyless = [sys.executable, str(ROOT / "serve.py"), *flags], os.environ | {KEY_VARIABLE: ""}
    with subprocess.Popen(command, env=keyless, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (url := process.stdout and process.stdout.readline().strip()):
                raise UserError("serve.py failed")
            yield url.removeprefix("http://")
        finally:
            process.terminate()


def ask(address: str, question: str, max_tokens: int) -> tuple[str, int]:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens, "temperature": 0}
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    if "error" in reply:
        raise UserError(reply["error"]["message"])
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]


def measure(address: str, at_once: int, options: Options) -> tuple[list[tuple[str, int]], float]:
    """The answers, and the tokens per second."""
    log(f"{options.clients} requests, {at_once} at a time ...")
    questions = [f"{number * 37}: " + "为什么？" * (1 + number % 4) for number in range(options.clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        answers = list(pool.map(lambda question: ask(address, question, options.max_new_tokens), questions))
    return answers, sum(tokens for _, tokens in answers) / (time.perf_counter() - start)


def main(options: Options) -> None:
    device = device_name(choose_device(options.device))
    try:
        config = XiheConfig(**{name: getattr(options, name) for name in SHAPES["106M"]})
    except ValueError as error:
        raise UserError(str(error)) from None
    with TemporaryDirectory() as folder:
        store_random_model(config, Path(folder))
        with serving(folder, options) as address:
            ask(address, "Warm up.", 4)
            solo, solo_rate = measure(address, 1, options)
            together, rate = measure(address, options.clients, options)
    equal = sum(one == other for one, other in zip(solo, together, strict=True))
    print(f"On {device}, answers of up to {options.max_new_tokens} tokens")
    print(f"1 client: {solo_rate:.1f} tokens/s")
    print(f"{options.clients} clients: {rate:.1f} tokens/s")
    print(f"ratio: {rate / solo_rate:.2f}")
    print(f"equal to their solo answer: {equal} of {options.clients} ({len(set(solo))} distinct)")


if __name__ == "__main__":
    run(main, Options)
