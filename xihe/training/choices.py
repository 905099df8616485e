"""Choosing the flags of pretraining that the user left out, from the time or size asked for, the data and the machine.

docs/measurements.md has the runs behind the numbers.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from xihe.base import clock
from xihe.base.console import log
from xihe.base.devices import choose_device, choose_dtype
from xihe.dataset import Dataset
from xihe.model import XiheConfig, XiheForCausalLM
from xihe.store.checkpoint import Checkpoint, model_names
from xihe.store.runs import read_resume_state
from xihe.training.loop import time_update
from xihe.training.objective import next_token_loss
from xihe.training.options import TrainOptions
from xihe.training.pace import MANY_EPOCHS, trial_seconds
from xihe.training.parallel import Ranks, process_group
from xihe.training.plan import Plan
from xihe.training.pretrain_options import PretrainOptions
from xihe.training.shapes import count_parameters, name_by_size, nearest_shape, suitable_tokens, training_flops
from xihe.training.sizing import explain_out_of_memory
from xihe.training.updates import DatasetUpdates

SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
USUAL = {"batch_size": 8, "accumulation_steps": 1, "embedding_lr_scale": 5.0}
USUAL_START = {"embedding_init": "counts", "length_ramp": True}
# An interrupted run that does not say what was chosen for it had the defaults of Xihe 0.1.0.
EARLIER = {"learning_rate": 1e-3, "embedding_lr_scale": 15.0, "weight_decay": 0.1, "embedding_decay": 0.0}
EARLIER_START = {"embedding_init": "random", "length_ramp": False}

MOST_EPOCHS = 16
MOST_TRIALS = 3  # shapes that --minutes times
LEAST_DECAY = 0.1
MOST_SHRINKING = 0.03  # the share of a weight that decay may take in one update
CPU_TOKENS, GPU_TOKENS = (2048, 4096), (16384, 16384)  # the fewest in an update, and the most in a batch


def as_flags(values: dict[str, Any]) -> str:
    def spell(name: str, value: Any) -> str:
        return f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name} {value}"

    return " ".join(spell(name, value) for name, value in values.items())


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


class Choices:
    """Once this is made, every flag in `options` has a value. A run stores those in `chosen`, to resume with them."""

    def __init__(self, options: PretrainOptions, shapes: list[XiheConfig], train: Dataset) -> None:
        self.options, self.shapes, self.train = options, shapes, train
        self.chosen: dict[str, Any] = {}
        self.device, self.ranks = choose_device(options.device), Ranks.from_environment()
        self.data_tokens = train.summary()["tokens"]
        self.sample_tokens, self.most_tokens = self.data_tokens / len(train), MOST_EPOCHS * self.data_tokens
        self.update_tokens, self.batch_tokens = CPU_TOKENS if self.device.type == "cpu" else GPU_TOKENS

        run_tokens = None
        if not options.is_sized:
            self._fill(_shape_flags(shapes[0]))
        if (stored := self._of_interrupted_run()) is not None:
            self._fill(stored)
        elif options.is_sized:
            run_tokens = self._choose_length(self._choose_shape())
        self._fill(_shape_flags(shapes[0]) | USUAL | USUAL_START)
        width = self.options.hidden_size
        self._fill({"learning_rate": two_digits(2e-3 * min(1, 256 / width))}, f"for a width of {width}")
        plan = Plan(len(train), self.options, self.ranks)
        self._choose_decay(run_tokens / self.data_tokens if run_tokens else plan.epochs, plan.steps_per_epoch)

    @property
    def config(self) -> XiheConfig:
        return self.options.shapes(self.shapes[0].vocab_size)[0]

    @property
    def target(self) -> Checkpoint:
        options = self.options
        return Checkpoint(options.save_dir, options.model_name or name_by_size(self.config), options.save_as)

    def _fill(self, values: dict[str, Any], reason: str = "") -> None:
        """Flags that the user gave win."""
        new = {name: value for name, value in values.items() if getattr(self.options, name) is None}
        self.options, self.chosen = replace(self.options, **new), self.chosen | new
        if new and reason:
            log(f"Chose {as_flags(new)}, {reason}")

    def _of_interrupted_run(self) -> dict[str, Any] | None:
        """A name that follows from a measured speed is not known, so look for the last run that was asked for alike."""
        options = self.options
        if options.restart or options.dry_run:
            return None
        is_named = options.model_name or not options.is_sized
        asked = {"minutes": options.minutes, "size": options.size} | options.given_shape()
        names = [self.target.name] if is_named else model_names(options.save_dir)
        targets = [Checkpoint(options.save_dir, name, options.save_as) for name in names]
        unfinished = [target for target in targets if target.resume_path.exists()]
        for target in sorted(unfinished, key=lambda target: -target.resume_path.stat().st_mtime):
            state = read_resume_state(target, settings_only=True)
            if state and (is_named or all(state["settings"].get(f"--{key}") == asked[key] for key in asked)):
                return state["training"].get("source", {}).get("chosen", EARLIER | EARLIER_START)
        return None

    def _choose_shape(self) -> float:
        """Returns the tokens that it trains on in a second."""
        if size := self.options.size:
            config = nearest_shape(self.shapes, lambda shape: count_parameters(shape) / self.options.parameters)
            speed, reason = self._tokens_per_second(config, trials=1), f"the nearest to {size}"
        else:
            config, speed = self._best_shape_for_the_time()
            has_spare_time = speed * self._seconds_left() > self.most_tokens
            reason = f"the size that suits the {'data' if has_spare_time else 'time'}"
        self._fill(_shape_flags(config), f"for {count_parameters(config):,} parameters: {reason}")
        log(f"This machine trains that on {speed:,.0f} tokens a second, and the data has {self.data_tokens:,} tokens")
        if (enough := two_digits(suitable_tokens(config) / MANY_EPOCHS)) > self.data_tokens:
            times = two_digits(enough / self.data_tokens)
            log(f"The data is too little for this size. {enough:,.0f} tokens would do, {times:,g} times as much.")
        return speed

    def _choose_length(self, speed: float) -> float:
        """Choose the batch too, and return the tokens that the run will train on."""
        asked = self.options
        in_time = speed * self._seconds_left() if asked.minutes else math.inf
        tokens = in_time if asked.minutes else suitable_tokens(self.config)
        if tokens > self.most_tokens and not asked.max_steps:
            self._fill({"epochs": MOST_EPOCHS}, "since more would only teach the data by heart")
        if epochs := self.options.epochs:
            tokens = min(in_time, epochs * self.data_tokens)
        self._choose_batch(tokens)
        per_update = self.data_tokens / Plan(len(self.train), self.options, self.ranks).steps_per_epoch
        if not (asked.minutes or epochs):
            self._fill({"max_steps": math.ceil(tokens / per_update)}, "for the tokens that suit this size")
        if steps := self.options.max_steps:
            tokens = min(in_time, steps * per_update)
        log(f"Expected: {two_digits(tokens):,.0f} tokens, in {two_digits(tokens / speed / 60):,g} minutes of updates")
        return tokens

    def _best_shape_for_the_time(self) -> tuple[XiheConfig, float]:
        """Also its speed. One shape's speed foretells that of the others, so each trial leads to a better guess."""
        flops = partial(training_flops, length=self.sample_tokens)

        def share_of_suitable(budget: float, shape: XiheConfig) -> float:
            return min(budget / flops(shape), self.most_tokens) / suitable_tokens(shape)

        config = nearest_shape(self.shapes, lambda shape: flops(shape) / 2e7)  # a small one
        tried: list[tuple[XiheConfig, float]] = []
        while len(tried) < MOST_TRIALS:
            tried.append((config, speed := self._tokens_per_second(config, MOST_TRIALS)))
            budget = speed * flops(config) * self._seconds_left()
            config = nearest_shape(self.shapes, partial(share_of_suitable, budget))
            if known := [pair for pair in tried if pair[0] == config]:
                return known[0]
        return tried[-1]

    def _seconds_left(self) -> float:
        with process_group(self.device):
            return max(1.0, 60 * (self.options.minutes or 0) - max(self.ranks.gather(clock.command_seconds())))

    def _tokens_per_second(self, config: XiheConfig, trials: int) -> float:
        """Of all ranks, in a share of the time for `trials`. A batch too large for the card shrinks from here on."""
        asked, size = self.options, self._largest_batch()
        options = TrainOptions(data_path=[], batch_size=size, device=asked.device, optimizer=asked.optimizer)
        source = DatasetUpdates(self.train, self.train.select(slice(0)), options)
        dtype, allowance = choose_dtype(asked.dtype, self.device, config.hidden_size), trial_seconds(asked.minutes or 5)
        with explain_out_of_memory(options):
            try:
                (model := XiheForCausalLM(config)).gradient_checkpointing = asked.gradient_checkpointing
                seconds = time_update(model, source, next_token_loss, options, dtype, allowance / trials)
                return self.data_tokens / source.plan.steps_per_epoch / seconds
            except torch.OutOfMemoryError:
                if size == 1 or asked.batch_size:
                    raise
        del model
        self.batch_tokens //= 2
        return self._tokens_per_second(config, trials)

    def _largest_batch(self) -> int:
        return self.options.batch_size or max(1, round(self.batch_tokens / self.sample_tokens))

    def _choose_batch(self, run_tokens: float) -> None:
        """A longer run gains from larger updates, as well as from more of them."""
        wanted = max(2 * math.sqrt(run_tokens), self.update_tokens)
        on_a_rank = max(1, round(wanted / self.sample_tokens / self.ranks.size))
        batches = self.options.accumulation_steps or max(1, round(on_a_rank / self._largest_batch()))
        size = min(math.ceil(on_a_rank / batches), self._largest_batch())
        reason = f"since a run this long gets updates of about {two_digits(wanted):,.0f} tokens"
        self._fill({"batch_size": size, "accumulation_steps": batches}, reason)

    def _choose_decay(self, epochs: float, steps_per_epoch: int) -> None:
        """Where the data repeats, decay wears the weights away within about an epoch. Only what recurs then stays."""
        shrinking = min(max(0, 1 - 1 / epochs) / steps_per_epoch, MOST_SHRINKING)
        decay = two_digits(shrinking / self.options.learning_rate)
        reason = (
            f"since the data will be seen about {two_digits(epochs):,g} times"
            if decay
            else "since no data is seen twice"
        )
        self._fill({"weight_decay": max(decay, LEAST_DECAY), "embedding_decay": decay}, reason)


def _shape_flags(config: XiheConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in SHAPE}
