"""Builders that many tests share."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import torch

import pretrain
from model import XiheConfig, XiheForCausalLM
from xihe.checkpoint import Checkpoint, RoleFacts, save_tensors
from xihe.data.layouts import as_messages
from xihe.tokenizer import Tokenizer

REPO = Path(__file__).parents[1]
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
MOE = {"use_moe": True, "num_routed_experts": 4, "intermediate_size": 16}
CHATS = [
    ("你是谁？", "我是羲和。"),
    ("天空是什么颜色？", "蓝色。"),
    ("写一个难字", "龘🙂好"),
    ("1+1=?", "2"),
    ("Say hello.", "Hello there!"),
    ("Capital of France?", "Paris."),
    ("Start a new line", "\nDone"),
    ("Count to three.", "One, two, three."),
]


def random_model(seed=0, **config):
    """Every weight is random: with the zero projections of a new model, attention could do anything unnoticed."""
    torch.manual_seed(seed)
    model = XiheForCausalLM(XiheConfig(**{"vocab_size": 96, **TINY, **config}))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=1.0 if weight.ndim == 1 else 0.0, std=0.2)
    return model.eval()


def save_model(model, folder, chat=True, context=128):
    checkpoint = Checkpoint(folder, "Random", "Instruct" if chat else "Base")
    with checkpoint.claim():
        checkpoint.register(vars(model.config), Tokenizer.load(), RoleFacts(chat, context, model.config.rope_theta))
        save_tensors(checkpoint.weights_path, model.state_dict())
    return checkpoint


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def document_rows(count, longest=12):
    chance = random.Random(count)
    words = ["水", "学习", "模型", " the", " cat", " runs", "。", " and", "数据", " light"]
    return [{"text": f"{n}:" + "".join(chance.choices(words, k=chance.randint(1, longest)))} for n in range(count)]


def chat_rows(pairs):
    return [{"messages": as_messages(*pair)} for pair in pairs]


def train(folder, data, **settings):
    """Pretrain a tiny model in this process."""
    defaults = {**TINY, "model_name": "Tiny", "batch_size": 2, "max_seq_len": 32, "log_interval": 1, "device": "cpu"}
    return pretrain.main(pretrain.Options(save_dir=folder, data_path=[data], **defaults | settings))


def as_flags(settings):
    return [
        part for name, value in settings.items() for part in [f"--{name}", *([] if value is True else [str(value)])]
    ]


def script(name, *arguments, ranks=1):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(launcher if ranks > 1 else []), str(REPO / name), *map(str, arguments)]


def environment(**extra):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return os.environ | {"PYTHONPATH": str(REPO)} | loopback | extra


def run(command, *, cwd=None, stdin="", check=True, **env):
    result = subprocess.run(
        command, cwd=cwd, input=stdin, env=environment(**env), capture_output=True, encoding="utf-8", timeout=600
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def weights_of(checkpoint):
    return torch.load(checkpoint.weights_path, weights_only=True)


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=tolerance)
