"""Export to GGUF, and run the real llama.cpp on it: a server of the test's own, on the loopback address."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import torch

import convert_model
from tests.support import random_model
from xihe.inference.sampling import Decoding
from xihe.store.artifact import Description, RoleFacts
from xihe.store.checkpoint import Checkpoint

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on PATH")
EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]  # by default it keeps keys and values in 16 bits


def export(checkpoint, folder, **settings):
    defaults = {"save_dir": checkpoint.save_dir, "role": checkpoint.role, "shell": "gguf"}
    convert_model.main(convert_model.Options(output_path=folder, **defaults | settings))
    return folder


def save_with(tokenizer, folder):
    model, checkpoint = random_model(vocab_size=tokenizer.vocab_size), Checkpoint(folder, "Random", "Instruct")
    checkpoint.store(model.state_dict(), Description(model.config, tokenizer, RoleFacts(True, 128, 1e6)))
    return checkpoint


def default_distribution(logits):
    """What chat.py samples from: its temperature first, and then its top-p."""
    ranked, order = (logits.detach() / Decoding.temperature).softmax(dim=0).sort(descending=True)
    kept = ranked * (ranked.cumsum(dim=0) - ranked < Decoding.top_p)
    return (kept / kept.sum())[order.argsort()]


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def post(self, path, **body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        reply = json.loads(response.read())
        connection.close()
        if response.status == 503:
            raise ConnectionError("still loading")
        assert response.status == 200, reply
        return reply

    def tokens(self, text):
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def chat_prompt(self, **request):
        return self.tokens(self.post("/apply-template", **request)["prompt"])

    def log_probabilities(self, ids, vocab_size):
        """Of every next token. It is made to write "a": it reports nothing for a token that is half a character."""
        reply = self.post("/completion", prompt=ids, n_predict=1, n_probs=vocab_size, logit_bias=[["a", 1000]])
        (step,) = reply["completion_probabilities"]
        by_id = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
        return torch.tensor([by_id[index] for index in range(vocab_size)])


@contextmanager
def llama_server(folder, flags=EXACT):
    (path,), server, log = folder.glob("*.gguf"), Server(), folder.with_suffix(".log")
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(server.port), "--offline", *flags]
    with log.open("wb") as output:
        process = subprocess.Popen([*command, "-t", "1", "-np", "1"], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while True:
            with suppress(ConnectionError):
                server.tokens("")
                break
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.05)
        yield server
    finally:
        process.kill()
        process.wait()
