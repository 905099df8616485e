"""Time a training step of the NumPy GPT against the same model in eager PyTorch, and on CuPy where it works.

A step is the forward and backward passes, clipping and AdamW, in float32, with every token supervised. The
implementations take turns in one process, from the same weights on the same batch. They share its allocator settings,
and OMP_NUM_THREADS sets the threads of both.
"""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpt_from_scratch.backend import choose_backend
from gpt_from_scratch.flags import HyphenFlags
from gpt_from_scratch.model import GPT, Batch, Config, Params, init_params
from gpt_from_scratch.optim import AdamW, train_step
from xihe.base.cli import run
from xihe.base.flags import option

LR, WEIGHT_DECAY, MAX_NORM = 1e-3, 0.01, 1.0
WARMUP_ROUNDS = 2


@dataclass(kw_only=True)
class Options(HyphenFlags):
    batch_size: int = option(16, "windows of 192 tokens", at_least=1)
    rounds: int = option(9, "timed steps of each implementation", at_least=1)
    cpu_time: bool = option(False, "count this process's CPU time, for one thread on a busy machine")

    def tunes_allocator(self) -> bool:
        return True


class TorchGPT:
    """The same model on PyTorch's own layers, fused attention and fused AdamW. The tests use it as their oracle."""

    def __init__(self, config: Config, params: Params, weight_decay: float) -> None:
        self.config = config
        decayed = [name for name in params if name.endswith(("qkv_w", "proj_w", "up_w", "down_w"))]
        self.params = {  # linear weights are [out, in], as nn.Linear keeps them
            name: torch.tensor((value.T if name in decayed else value).copy(), requires_grad=True)
            for name, value in params.items()
        }
        groups = [
            {"params": [self.params[name] for name in decayed], "weight_decay": weight_decay},
            {"params": [self.params[name] for name in params if name not in decayed], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.params[f"{name}_w"], self.params[f"{name}_b"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.params[f"{name}_w"], self.params[f"{name}_b"])

    def loss(self, batch: Batch) -> Tensor:
        """The mean over the supervised targets, for windows of one chat each."""
        tokens, targets = torch.tensor(batch.tokens), torch.tensor(np.where(batch.supervised, batch.targets, -100))
        B, T = tokens.shape
        x = F.embedding(tokens, self.params["tok_emb"]) + self.params["pos_emb"][:T]
        for layer in range(self.config.n_layers):
            qkv = self._linear(f"{layer}.qkv", self._norm(f"{layer}.ln1", x))
            q, k, v = (part.view(B, T, self.config.n_heads, -1).transpose(1, 2) for part in qkv.chunk(3, dim=-1))
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self._linear(f"{layer}.proj", heads.transpose(1, 2).reshape(B, T, -1))
            hidden = self._linear(f"{layer}.up", self._norm(f"{layer}.ln2", x))
            x = x + self._linear(f"{layer}.down", F.gelu(hidden, approximate="tanh"))
        logits = F.linear(self._norm("ln_final", x), self.params["tok_emb"])
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def train_step(self, batch: Batch, lr: float, max_norm: float) -> float:
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.params.values(), max_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        return loss.item()


def random_batch(config: Config, size: int, seed: int = 0) -> Batch:
    stream = np.random.default_rng(seed).integers(config.vocab_size, size=(size, config.seq_len + 1))
    positions = np.tile(np.arange(config.seq_len), (size, 1))
    return Batch(stream[:, :-1], positions, stream[:, 1:], np.ones(positions.shape, bool))


def make_step(config: Config, params: Params, batch: Batch, xp: ModuleType) -> Callable[[], float]:
    model = GPT(config, params, xp)
    optimizer = AdamW(model.params, WEIGHT_DECAY)

    def step() -> float:
        loss = train_step(model, optimizer, [batch], LR, MAX_NORM)
        if xp is not np:
            xp.cuda.Device().synchronize()
        return loss

    return step


def main(options: Options) -> None:
    config = Config()
    params, batch = init_params(config, seed=0), random_batch(config, options.batch_size)
    reference = TorchGPT(config, params, WEIGHT_DECAY)
    steps = {
        "NumPy": make_step(config, params, batch, choose_backend("cpu")),
        "PyTorch": lambda: reference.train_step(batch, LR, MAX_NORM),
    }
    if not options.cpu_time and (xp := choose_backend("auto")) is not np:
        steps["CuPy"] = make_step(config, params, batch, xp)

    clock = time.process_time if options.cpu_time else time.perf_counter
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    losses = {}
    for _ in range(WARMUP_ROUNDS + options.rounds):
        for name, step in steps.items():
            time.sleep(0.3)  # the previous step's threads spin for a while before they give up their cores
            started = clock()
            losses[name] = step()
            seconds[name].append(clock() - started)

    print(
        f"{sum(value.size for value in params.values()):,} parameters, batch {options.batch_size} x {config.seq_len}, "
        f"{torch.get_num_threads()} thread(s) of {os.cpu_count()}, NumPy {np.__version__}, PyTorch {torch.__version__}"
    )
    medians = {name: statistics.median(times[WARMUP_ROUNDS:]) for name, times in seconds.items()}
    for name, median in medians.items():
        tokens_per_s = batch.tokens.size / median
        print(f"{name:<8}{median * 1000:8.1f} ms a step {tokens_per_s:9,.0f} tokens/s   last loss {losses[name]:.4f}")
    print(f"NumPy runs at {medians['PyTorch'] / medians['NumPy']:.2f} times the speed of PyTorch")


if __name__ == "__main__":
    run(main, Options)
