"""The command itself."""

import signal
import socket
import subprocess

import pytest
import requests

import serve
from tests.support import CHATS, environment, script
from xihe.base.errors import UserError


def test_it_answers_a_plain_post_and_stops_cleanly_on_ctrl_c(folder):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    command = script("serve.py", "--save_dir", folder, "--port", 0)
    with subprocess.Popen(command, env=environment(XIHE_API_KEY=""), **pipes) as process:
        try:
            url, (question, answer) = process.stdout.readline().strip(), CHATS[0]
            assert url.startswith("http://127.0.0.1:")
            body = {"model": "xihe", "messages": [{"role": "user", "content": question}]}
            reply = requests.post(f"{url}/v1/chat/completions", json=body | {"max_tokens": 64, "temperature": 0})
            assert reply.json()["choices"][0]["message"]["content"] == answer
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]
            assert process.returncode == 130
        finally:
            process.kill()


def test_a_port_in_use_or_a_missing_model_is_told_before_serving(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match=r"is in use.*--port"):
        serve.main(serve.Options(save_dir=folder, port=taken.getsockname()[1]))
    with pytest.raises(UserError, match="there is no model"):
        serve.main(serve.Options(save_dir=tmp_path, port=0))
