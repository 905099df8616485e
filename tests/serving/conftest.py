import shutil
from contextlib import ExitStack, contextmanager
from threading import Thread

import openai
import pytest
import torch

from tests.support import train_adapter
from xihe.serving.options import ServingOptions
from xihe.serving.server import Server


def load(served):
    return served.load(torch.device("cpu"), "auto")


@contextmanager
def running(folder, key=None, load=load, **settings):
    server = Server(ServingOptions(save_dir=folder, port=0, **{"temperature": 0} | settings), key, load)
    thread = Thread(target=server.serve_until_stopped)
    thread.start()
    try:
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key or "none", max_retries=0, timeout=60) as client:
            server.client = client
            yield server
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tuned, chats):
    """`tuned`'s Base and Instruct, and a soft prompt. Tests must not write to it."""
    folder = shutil.copytree(tuned.save_dir, tmp_path_factory.mktemp("served") / "out")
    train_adapter(folder, chats, "prompt", max_steps=40)  # after one update it may end every answer at once
    return folder


@pytest.fixture(scope="session")
def server(folder):
    with running(folder) as server:
        yield server


@pytest.fixture
def start(folder):
    """Start a server of the test's own."""
    with ExitStack() as stack:
        yield lambda folder=folder, **settings: stack.enter_context(running(folder, **settings))
