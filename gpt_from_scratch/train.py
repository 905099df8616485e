"""Train the GPT on a prepared data folder. Ctrl-C saves, and the same command resumes."""

import math
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpt_from_scratch.backend import choose_backend
from gpt_from_scratch.checkpoint import Checkpoint
from gpt_from_scratch.corpus import Corpus, read_corpus
from gpt_from_scratch.model import GPT
from gpt_from_scratch.optim import AdamW, learning_rate, train_step
from gpt_from_scratch.starting import BEST, LATEST, set_aside, starting_point
from gpt_from_scratch.storage import sole_writer
from gpt_from_scratch.train_options import Options
from gpt_from_scratch.windows import Windows
from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.interrupts import deferred_signals


class Trainer:
    def __init__(self, options: Options, corpus: Corpus, start: Checkpoint) -> None:
        xp = choose_backend(options.device, options.tf32)
        self.options, self.progress = options, start.progress
        self.model = GPT(start.config, start.params, xp, options.dropout)
        self.optimizer = AdamW(self.model.params, options.weight_decay)
        self.optimizer.steps = start.progress.step
        self.optimizer.m |= {name: xp.asarray(value) for name, value in start.m.items()}
        self.optimizer.v |= {name: xp.asarray(value) for name, value in start.v.items()}
        self.state = replace(start, params=self.model.params, m=self.optimizer.m, v=self.optimizer.v)  # live arrays

        seq_len = options.seq_len or start.config.seq_len
        self.train_windows = Windows(corpus.train, seq_len)
        self.train_starts = eligible_starts(self.train_windows, options.min_mask_frac)
        val = Windows(corpus.val, seq_len)  # the same windows each time, so that the losses compare
        val_starts = np.random.default_rng(0).permutation(val.starts)[: options.eval_iters * options.windows_per_step]
        self.val_batches = val.batches(val_starts, options.batch_size)

        log(f"{sum(value.size for value in start.params.values()):,} parameters on {xp.__name__}")
        log(f"Drawing from {len(self.train_starts):,} of {len(self.train_windows.starts):,} windows")
        if not self.val_batches:
            log(f"The data has no validation chats, so {BEST} will be the last weights")

    def update(self, step: int) -> float:
        """A step's randomness comes from the seed and its number alone, so there is no generator to save."""
        options = self.options
        rng = np.random.default_rng([options.seed, step])
        starts = rng.choice(self.train_starts, options.windows_per_step)
        dropout_rng = self.model.xp.random.default_rng(int(rng.integers(2**31))) if options.dropout else None
        batches = self.train_windows.batches(starts, options.batch_size)
        lr = learning_rate(step, **options.schedule)
        loss = train_step(self.model, self.optimizer, batches, lr, options.grad_clip, dropout_rng)
        self.progress.step = step
        return loss

    def keep_if_best(self) -> None:
        if self.val_batches:
            targets = sum(int(batch.supervised.sum()) for batch in self.val_batches)
            loss = sum(self.model.loss(batch)[0] for batch in self.val_batches) / targets
            if not math.isfinite(loss):
                raise UserError("the validation loss is not finite. Lower --lr, and pass --restart")
            log(f"step {self.progress.step}: val loss {loss:.4f}")
            if self.progress.best_val_loss is not None and loss >= self.progress.best_val_loss:
                return
            self.progress.best_val_loss = loss
        replace(self.state, m={}, v={}).save(self.options.checkpoint_dir / BEST)

    def fit(self, latest: Path) -> None:
        options = self.options
        losses, seconds = [], 0.0
        with deferred_signals() as stop:
            for step in range(self.progress.step + 1, options.steps + 1):
                began = time.perf_counter()
                losses.append(self.update(step))
                seconds += time.perf_counter() - began
                is_last = step == options.steps
                if step % options.log_every == 0 or is_last:
                    rate = len(losses) * options.windows_per_step * self.train_windows.seq_len / seconds
                    log(f"step {step}/{options.steps}: loss {np.mean(losses):.4f}, {rate:,.0f} tokens/s")
                    losses, seconds = [], 0.0
                if step % options.eval_every == 0 or is_last:
                    self.keep_if_best()
                stopping = stop.signal  # read once: a signal between the two tests below would skip the save
                if step % options.save_every == 0 or is_last or stopping:
                    self.state.save(latest)
                if stopping and not is_last:
                    log(f"Saved step {step} to {latest}. The same command, without --restart, resumes it.")
                    sys.exit(128 + stopping)


def eligible_starts(windows: Windows, min_mask_frac: float) -> np.ndarray:
    if (most := windows.mask_fracs.max()) < min_mask_frac:
        raise UserError(f"no window reaches --min-mask-frac {min_mask_frac}: the best has {most:.3f}. Lower it")
    return windows.starts[windows.mask_fracs >= min_mask_frac]


def main(options: Options) -> None:
    corpus, folder = read_corpus(options.data_dir), options.checkpoint_dir
    with sole_writer(folder), np.errstate(over="ignore", invalid="ignore"):  # `train_step` reports what is not finite
        trainer = Trainer(options, corpus, starting_point(options, corpus))
        if trainer.progress.step == 0:
            set_aside(folder)
        trainer.fit(folder / LATEST)
    log(f"Wrote {folder / BEST} and {folder / LATEST}")


if __name__ == "__main__":
    run(main, Options)
