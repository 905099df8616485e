"""Run the real Ollama on an export: a server of the test's own, on the loopback address."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.convert.llama_cpp import Server

needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on PATH")


class Ollama(Server):
    def chat(self, messages, **options):
        settings = {"temperature": 0, "num_thread": 1, "num_ctx": 1024} | options
        return self.post("/api/chat", model="xihe", messages=messages, stream=False, options=settings)


@contextmanager
def ollama_server(folder):
    server, home = Ollama(), folder.with_suffix(".ollama")
    own = {"HOME": home, "OLLAMA_MODELS": home / "models", "OLLAMA_HOST": f"127.0.0.1:{server.port}"}
    environment = os.environ | {name: str(value) for name, value in own.items()} | {"OLLAMA_NO_CLOUD": "1"}
    home.mkdir()
    with (home / "log").open("wb") as log:
        process = subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while subprocess.run(["ollama", "list"], env=environment, capture_output=True).returncode:
            assert process.poll() is None and time.monotonic() < deadline, (home / "log").read_text(errors="replace")
            time.sleep(0.1)
        made = subprocess.run(["ollama", "create", "xihe"], cwd=folder, env=environment, capture_output=True, text=True)
        assert made.returncode == 0, made.stderr
        yield server
    finally:
        process.terminate()  # so that it stops its runner too
        process.wait()
