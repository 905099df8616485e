"""Train the GPT on a prepared data folder. Ctrl-C saves, and the same command resumes."""

import math
import time
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from gpt_from_scratch.backend import choose_backend
from gpt_from_scratch.checkpoint import Checkpoint, Progress
from gpt_from_scratch.corpus import Corpus, read_corpus
from gpt_from_scratch.flags import DeviceFlags
from gpt_from_scratch.model import GPT, Batch, Config, init_params
from gpt_from_scratch.optim import AdamW, learning_rate, train_step
from gpt_from_scratch.storage import lock_folder
from gpt_from_scratch.windows import Windows
from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.files import Drafts, atomic_group
from xihe.base.flags import REQUIRED, option
from xihe.base.interrupts import Interrupted, deferred_signals
from xihe.training.divergence import PROBE_SAMPLES, Diverged, Divergence

BEST, LATEST = "best.npz", "latest.npz"


@dataclass(kw_only=True)
class Options(DeviceFlags):
    data_dir: Path = option(REQUIRED, "a folder that prepare_data wrote")
    checkpoint_dir: Path = option(REQUIRED, "where best.npz and latest.npz go")
    init_from: Path | None = option(None, "start from this checkpoint's weights and shape, with a new optimizer")
    restart: bool = option(False, "start over instead of resuming; the earlier checkpoints move to replaced/")

    seq_len: int | None = option(None, "tokens per window (default: the checkpoint's, or the data's)", at_least=2)
    d_model: int | None = option(None, "hidden size (default: 192)", at_least=1)
    n_layers: int | None = option(None, "transformer blocks (default: 4)", at_least=1)
    n_heads: int | None = option(None, "attention heads (default: 6)", at_least=1)

    steps: int = option(2000, "optimizer steps", at_least=1)
    batch_size: int = option(16, "windows per forward pass", at_least=1)
    accumulation_steps: int = option(1, "batches per optimizer step", at_least=1)
    min_mask_frac: float = option(0.0, "draw only windows with this share of supervised tokens", at_least=0, at_most=1)
    lr: float = option(1e-3, "peak learning rate", above=0)
    min_lr: float | None = option(None, "final learning rate (default: a tenth of --lr)", at_least=0)
    warmup_steps: int | None = option(None, "steps of linear warmup (default: a twentieth of --steps)", at_least=0)
    weight_decay: float = option(0.01, "AdamW's weight decay, on the blocks' matrices only", at_least=0)
    grad_clip: float = option(1.0, "maximum gradient norm; 0 for no clipping", at_least=0)
    dropout: float = option(0.0, "dropout on the embeddings and on each residual branch", at_least=0, below=1)
    seed: int = option(0, "seeds the initial weights, the choice of windows and dropout", at_least=0)

    eval_every: int = option(200, "steps between validations", at_least=1)
    eval_iters: int = option(20, "batches per validation, at most", at_least=1)
    save_every: int = option(200, "steps between writes of latest.npz", at_least=1)
    log_every: int = option(50, "steps between lines of the log", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_lr is not None and self.min_lr > self.lr:
            raise UserError(f"--min-lr {self.min_lr} is above --lr {self.lr}. Lower it, or leave it out")

    @property
    def windows_per_step(self) -> int:
        return self.batch_size * self.accumulation_steps

    @property
    def shape(self) -> dict[str, int]:
        """The model sizes that were given as flags."""
        sizes = {name: getattr(self, name) for name in ("seq_len", "d_model", "n_layers", "n_heads")}
        return {name: size for name, size in sizes.items() if size is not None}

    @property
    def schedule(self) -> dict[str, Any]:
        """The arguments of `learning_rate`."""
        warmup_steps = self.steps // 20 if self.warmup_steps is None else self.warmup_steps
        floor = self.lr / 10 if self.min_lr is None else self.min_lr
        return {"steps": self.steps, "warmup_steps": warmup_steps, "peak": self.lr, "floor": floor}

    def settings(self, data_fingerprint: str) -> dict[str, Any]:
        """The settings that must not change on resume. Checkpoints store these keys, and messages show them."""
        names = ("steps", "min_mask_frac", "lr", "min_lr", "warmup_steps", "weight_decay", "grad_clip", "dropout")
        return {self.spell(name): getattr(self, name) for name in (*names, "seed", *self.shape)} | {
            "--init-from": self.init_from and Path(self.init_from).as_posix(),
            "--batch-size x --accumulation-steps": self.windows_per_step,
            "--eval-iters": self.eval_iters,  # losses on other windows are not comparable with the best so far
            "the data's fingerprint": data_fingerprint,
        }


class Trainer:
    def __init__(self, options: Options, corpus: Corpus, start: Checkpoint) -> None:
        xp = choose_backend(options.device, options.tf32)
        self.options, self.progress = options, start.progress
        self.has_saved = start.progress.step > 0
        self.model = GPT(start.config, start.params, xp, options.dropout)
        self.optimizer = AdamW(self.model.params, options.weight_decay)
        self.optimizer.steps = start.progress.step
        self.optimizer.m |= {name: xp.asarray(value) for name, value in start.m.items()}
        self.optimizer.v |= {name: xp.asarray(value) for name, value in start.v.items()}
        self.state = replace(start, params=self.model.params, m=self.optimizer.m, v=self.optimizer.v)  # no copies

        seq_len = options.seq_len or start.config.seq_len
        self.train_windows = Windows(corpus.train, seq_len)
        self.train_starts = eligible_starts(self.train_windows, options.min_mask_frac)
        val = Windows(corpus.val, seq_len)  # the same windows each time, so that the losses are comparable
        val_starts = np.random.default_rng(0).permutation(val.starts)[: options.eval_iters * options.windows_per_step]
        self.val_batches = val.batches(val_starts, options.batch_size)
        probe = self.train_windows.batches(
            np.random.default_rng(0).choice(self.train_starts, PROBE_SAMPLES), options.batch_size
        )
        guessing = math.log(start.config.vocab_size)  # a resumed run no longer has its first weights
        self.divergence = Divergence(
            lambda: self.mean_loss(probe), guessing if self.has_saved else self.mean_loss(probe)
        )

        log(f"{sum(value.size for value in start.params.values()):,} parameters on {xp.__name__}")
        log(f"Drawing from {len(self.train_starts):,} of {len(self.train_windows.starts):,} windows")
        if not self.val_batches:
            log(f"The data has no validation chats, so {BEST} will be the last weights")

    def update(self, step: int) -> float:
        """A step's randomness comes from the seed and its number alone, so there is no RNG state to save."""
        options = self.options
        rng = np.random.default_rng([options.seed, step])
        starts = rng.choice(self.train_starts, options.windows_per_step)
        dropout_rng = self.model.xp.random.default_rng(int(rng.integers(2**31))) if options.dropout else None
        batches = self.train_windows.batches(starts, options.batch_size)
        lr = learning_rate(step, **options.schedule)
        loss = train_step(self.model, self.optimizer, batches, lr, options.grad_clip, dropout_rng)
        self.progress.step = step
        self.divergence.add(loss)
        return loss

    def save(self, checkpoint: Checkpoint, path: Path) -> None:
        """An earlier run's checkpoints stay where they are until this run's first one is whole."""
        with atomic_group(path) as drafts:
            checkpoint.save(drafts.of(path))
            archive = None if self.has_saved else archive_checkpoints(path.parent, drafts)
        if drafts.moves:
            log(f"Moved the earlier checkpoints to {archive}")
        self.has_saved = True

    def mean_loss(self, batches: list[Batch]) -> float:
        num_targets = sum(int(batch.supervised.sum()) for batch in batches)
        return sum(self.model.loss(batch)[0] for batch in batches) / num_targets

    def validate(self) -> bool:
        """Whether these are the best weights so far."""
        if self.val_batches:
            loss = self.mean_loss(self.val_batches)
            if not math.isfinite(loss):
                raise UserError("the validation loss is not finite. Lower --lr, and pass --restart")
            log(f"step {self.progress.step}: val loss {loss:.4f}")
            best = self.progress.best_val_loss
            if self.divergence.is_high() or (best is not None and loss >= best):
                return False
            self.progress.best_val_loss = loss
        return not self.divergence.is_high()

    def fit(self, latest: Path) -> None:
        options = self.options
        losses, seconds = [], 0.0
        with deferred_signals() as stop:
            for step in range(self.progress.step + 1, options.steps + 1):
                started = time.perf_counter()
                losses.append(self.update(step))
                seconds += time.perf_counter() - started
                is_last = step == options.steps
                if step % options.log_every == 0 or is_last:
                    tokens_per_s = len(losses) * options.windows_per_step * self.train_windows.seq_len / seconds
                    log(f"step {step}/{options.steps}: loss {np.mean(losses):.4f}, {tokens_per_s:,.0f} tokens/s")
                    losses, seconds = [], 0.0
                is_best = (step % options.eval_every == 0 or is_last) and self.validate()
                stop_signal = stop.signal  # read once: a signal between the checks below would skip the save
                is_leaving = is_last or stop_signal != 0
                self.divergence.check(stop_signal != 0, is_last)
                if is_best:
                    self.save(replace(self.state, m={}, v={}), latest.with_name(BEST))
                if is_leaving or (step % options.save_every == 0 and not self.divergence.is_high()):
                    self.save(self.state, latest)
                if stop_signal and not is_last:
                    saved = f"Saved step {step} to {latest}. The same command, without --restart, resumes it."
                    raise Interrupted(saved, stop_signal)


def eligible_starts(windows: Windows, min_mask_frac: float) -> np.ndarray:
    if (highest := windows.mask_fracs.max()) < min_mask_frac:
        raise UserError(f"no window reaches --min-mask-frac {min_mask_frac}: the best has {highest:.3f}. Lower it")
    return windows.starts[windows.mask_fracs >= min_mask_frac]


def initial_checkpoint(options: Options, corpus: Corpus) -> Checkpoint:
    """The interrupted run if there is one, else the weights of --init-from, else random weights.

    This changes no file, so an error found later still leaves the folder as it was.
    """
    progress = Progress(options.settings(corpus.fingerprint))
    latest = options.checkpoint_dir / LATEST
    if latest.exists() and not options.restart:
        earlier = Checkpoint.load(latest)
        if earlier.progress.step < earlier.progress.settings["--steps"]:
            _check_same_run(earlier.progress, progress, latest)
            log(f"Resuming {latest} after step {earlier.progress.step}")
            return earlier
    if options.init_from:
        source = Checkpoint.load(options.init_from)
        source.check_tokenizer(corpus.tokenizer, options.data_dir)
        _check_same_shape(source.config, options)
        return Checkpoint(source.config, source.tokenizer, progress, source.params)
    config = Config(len(corpus.tokenizer), **{"seq_len": corpus.seq_len} | options.shape)
    return Checkpoint(config, corpus.tokenizer, progress, init_params(config, options.seed))


def _check_same_run(earlier: Progress, now: Progress, path: Path) -> None:
    changes = [
        f"{name} was {earlier.settings.get(name)} and is now {now.settings.get(name)}"
        for name in earlier.settings | now.settings
        if earlier.settings.get(name) != now.settings.get(name)
    ]
    if changes:
        raise UserError(
            f"{path} is an unfinished run with other settings: {'; '.join(changes)}.\n"
            "Repeat its command to resume it, pass --restart to start over, or use another --checkpoint-dir"
        )


def _check_same_shape(config: Config, options: Options) -> None:
    for name, size in options.shape.items():
        stored = getattr(config, name)
        if size > stored if name == "seq_len" else size != stored:  # shorter windows just use fewer positions
            flag = options.spell(name)
            raise UserError(f"{options.init_from} has {flag} {stored}, which cannot become {size}. Leave {flag} out")


def archive_checkpoints(folder: Path, drafts: Drafts) -> Path:
    """An earlier run's checkpoints are to move to replaced/1, replaced/2, ..."""
    archive = next(path for number in count(1) if not (path := folder / "replaced" / str(number)).exists())
    for name in (BEST, LATEST):
        drafts.move_aside(folder / name, archive / name)
    return archive


def main(options: Options) -> None:
    corpus, folder = read_corpus(options.data_dir), options.checkpoint_dir
    with lock_folder(folder), np.errstate(over="ignore", invalid="ignore"):  # `train_step` reports what is not finite
        trainer = Trainer(options, corpus, initial_checkpoint(options, corpus))
        try:
            trainer.fit(folder / LATEST)
        except Diverged as error:
            raise UserError(
                f"the run blew up at --lr {options.lr:g}: {error} by step {trainer.progress.step}. "
                "Nothing more was saved.\nLower --lr, and pass --restart"
            ) from None
    log(f"Wrote {folder / BEST} and {folder / LATEST}")


if __name__ == "__main__":
    run(main, Options)
