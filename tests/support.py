"""Builders that many tests share."""

import importlib
import json
import os
import random
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import pretrain
from xihe.adapters import METHODS
from xihe.base.interrupts import Interrupted
from xihe.data.records import as_messages
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheConfig, XiheForCausalLM
from xihe.store.adapter import StoredAdapter
from xihe.store.artifact import Description, RoleFacts
from xihe.store.checkpoint import Checkpoint
from xihe.store.runs import read_metrics
from xihe.store.weights import trained_weights
from xihe.training import loop

REPO = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def random_adapter(model, method, **settings):
    """Every adapter weight is moved off its start, where most methods would change nothing."""
    adapted = METHODS[method](**settings).apply(model, Tokenizer.load())
    with torch.no_grad():
        for weight in trained_weights(adapted).values():
            weight.add_(0.2 * torch.randn_like(weight))
    return adapted


def train_adapter(folder, data, method, **settings):
    module = importlib.import_module(f"{method}_sft")
    defaults = {"batch_size": 2, "log_interval": 1, "device": "cpu"}
    result = module.main(module.Options(save_dir=folder, data_path=[data], **defaults | settings))
    return StoredAdapter(result.path, folder)


def save_model(model, folder, chat=True, context=128):
    checkpoint = Checkpoint(folder, "Random", "Instruct" if chat else "Base")
    facts = RoleFacts(chat, context, model.config.rope_theta)
    checkpoint.store(model.state_dict(), Description(model.config, Tokenizer.load(), facts))
    return checkpoint


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def document_rows(count, longest=12):
    rng = random.Random(count)
    words = ["水", "学习", "模型", " the", " cat", " runs", "。", " and", "数据", " light"]
    return [{"text": f"{n}:" + "".join(rng.choices(words, k=rng.randint(1, longest)))} for n in range(count)]


def chat_rows(pairs):
    return [{"messages": as_messages(*pair)} for pair in pairs]


def train(folder, data, **settings):
    """Pretrain a tiny model in this process."""
    defaults = {**TINY, "model_name": "Tiny", "batch_size": 2, "max_seq_len": 32, "log_interval": 1, "device": "cpu"}
    return pretrain.main(pretrain.Options(save_dir=folder, data_path=[data], **defaults | settings)).target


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


@contextmanager
def interrupted(step, halfway=False, number=signal.SIGINT):
    """Send this process a real signal during an update: at its end, or after its first batch."""
    train_step = loop.train_step

    def signalling(model, update, *rest):
        if update.step != step:
            return train_step(model, update, *rest)
        if halfway:
            with model.norm.register_forward_hook(lambda *_: signal.raise_signal(number)):
                return train_step(model, update, *rest)
        stats = train_step(model, update, *rest)
        signal.raise_signal(number)
        return stats

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted) as stop:
        patch.setattr(loop, "train_step", signalling)
        yield
    assert stop.value.signal == number


def column(checkpoint, key):
    return [row[key] for row in read_metrics(checkpoint.run_dir) if key in row]


def record(checkpoint):
    return json.loads((checkpoint.run_dir / "run.json").read_bytes())


def weights_of(checkpoint):
    return torch.load(checkpoint.weights_path, weights_only=True)


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=tolerance)
