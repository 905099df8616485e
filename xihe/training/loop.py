"""The one training loop. It knows no model, data layout or loss: a stage hands it those."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice

import numpy as np
import torch

from xihe.allocator import keep_freed_memory
from xihe.devices import autocast, choose_device, choose_dtype
from xihe.evaluation.loss import measure
from xihe.evaluation.seen import Seen
from xihe.files import file_fingerprint
from xihe.interfaces import LanguageModel, Samples
from xihe.result import Description, RoleFacts
from xihe.selection import AdapterChoice
from xihe.training import optimizer_state
from xihe.training.bookkeeper import Bookkeeper, run_settings
from xihe.training.compiler import compile_if_worthwhile
from xihe.training.gradient import Accumulator, Update, updates
from xihe.training.interrupts import StopRequest
from xihe.training.objective import Objective
from xihe.training.optim import Optimizer
from xihe.training.options import TrainOptions
from xihe.training.plan import Plan
from xihe.training.progress import Interval
from xihe.training.ranks import Ranks, join_ranks
from xihe.training.saver import Saver
from xihe.training.sharding import shard
from xihe.training.sizing import DRY_RUN_UPDATES, advice_on_memory, forecast
from xihe.training.stage import Stage


def fit(
    model: LanguageModel,
    train: Samples,
    validation: Samples,
    objective: Objective,
    options: TrainOptions,
    stage: Stage,
    prepare: Callable[[Plan, Ranks], None] | None = None,
) -> None:
    """Train `model` and write it as `stage.target`, resuming if an earlier run of it was interrupted.

    `prepare` runs first, on the device and in the run's precision, while the model still has its starting weights.
    """
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device, model.config.hidden_size)
    if device.type == "cpu":
        keep_freed_memory()
    model.gradient_checkpointing = options.gradient_checkpointing

    with (
        advice_on_memory(options),
        join_ranks(device) as ranks,
        stage.target.claim() if ranks.rank == 0 and not options.dry_run else nullcontext(),
    ):
        model.to(device).train()
        ranks.wait()
        plan = Plan(len(train), options, ranks.size)
        if prepare and not options.dry_run:  # it may take long, and an update costs the same without
            with autocast(device, dtype):
                prepare(plan, ranks)

        def validate() -> dict[str, float]:
            with autocast(device, dtype):
                return measure(model, validation, objective, options.batch_size, ranks)

        def rehearse() -> None:
            accumulator.accumulate(next(updates(train, plan, ranks.rank, 1)), torch.Tensor.backward)
            optimizer.zero_grad()

        books = Bookkeeper(plan, _saver(model, train, validation, plan, stage), ranks.rank, train, validation, validate)
        state = None if options.dry_run else books.resume()
        if sharded := options.parallel == "fsdp" and ranks.size > 1:
            shard(model, ranks)
        optimizer = Optimizer(model.named_parameters(), options, device, dtype)
        accumulator = Accumulator(model, objective, dtype, ranks, options.aux_loss_alpha)
        if state:
            optimizer_state.restore(optimizer, stage.target.run_dir, state)
            del state  # or its tensors would stay in memory for the whole run
        tokens = books.data["train"]["tokens"] * plan.epochs
        compiled = compile_if_worthwhile(model, options.compile, tokens / ranks.size, rehearse)
        if options.dry_run:
            few = islice(updates(train, plan, ranks.rank, 1), DRY_RUN_UPDATES)
            timed = [_learn(update, accumulator, optimizer, plan, StopRequest())[0] for update in few]
            if ranks.rank == 0:
                print(forecast(list(filter(None, timed)), plan, tokens, device))
            return

        with books.running(device, dtype, compiled=compiled, sharded=sharded) as stop:
            if ranks.rank == 0 and not books.progress.step:
                _seen_before(stage, options).write(stage.target.run_dir, train)
            for update in updates(train, plan, ranks.rank, books.progress.step + 1, options.num_workers):
                learned, stopped_by = _learn(update, accumulator, optimizer, plan, stop)
                if books.after(learned, stopped_by):
                    _save(books, optimizer)
                if stopped_by:
                    break


def _learn(
    update: Update, accumulator: Accumulator, optimizer: Optimizer, plan: Plan, stop: StopRequest
) -> tuple[Interval | None, int]:
    """One update. Returns its sums, or None if it was given up; and the signal that any rank has received, or 0."""
    began, ranks = time.perf_counter(), accumulator.ranks
    # Seeded by the step, so that dropout resumes exactly with no generator state to save.
    torch.manual_seed(int(np.random.SeedSequence([plan.options.seed, update.step, ranks.rank]).generate_state(1)[0]))
    sums = accumulator.accumulate(update, optimizer.backward, give_up=lambda: stop.signal != 0)
    if sums is None:
        return None, stop.signal
    sums["stops"] = sums["loss"].new_tensor(stop.signal != 0)
    totals = dict(zip(sums, ranks.sum(torch.stack(list(sums.values()))), strict=True))
    loss, balance, tokens, stops = (totals.pop(name, 0.0) for name in ("loss", "balance", "tokens", "stops"))
    if not math.isfinite(loss):
        raise FloatingPointError("the loss")
    norm = optimizer.step(plan.learning_rate(update.step))
    if not math.isfinite(norm) and not optimizer.overflow_is_expected():
        raise FloatingPointError("the gradient")
    seconds = time.perf_counter() - began
    return Interval(loss, update.terms, balance, update.samples, round(tokens), seconds, totals), stop.agreed(stops)


def _save(books: Bookkeeper, optimizer: Optimizer) -> None:
    run_dir, step = books.saver.target.run_dir, books.progress.step
    state = optimizer_state.store(optimizer, run_dir, step) if step < books.plan.steps else {}
    books.save(state)
    if books.rank == 0:
        optimizer_state.discard_slices(run_dir, keep=state.get("slices"))


def _seen_before(stage: Stage, options: TrainOptions) -> Seen:
    """What the starting weights were trained on. DPO can start from a role with an adapter merged in."""
    if stage.source is None:
        return Seen()
    adapter = options.adapter(stage.source.role) if isinstance(options, AdapterChoice) else None
    return Seen.by((adapter or stage.source).run_dir)


def _saver(model: LanguageModel, train: Samples, validation: Samples, plan: Plan, stage: Stage) -> Saver:
    source = stage.source
    length = max(plan.options.max_seq_len, source.facts().max_seq_len if source else 0)
    facts = RoleFacts(train.summary()["kind"] != "text", length, model.config.rope_theta)
    settings = run_settings(plan.options, plan, train, validation) | {
        "tokenizer": stage.tokenizer.fingerprint,
        "starting role": source.label if source else None,
        "starting weights": file_fingerprint(source.weights_path) if source else None,
        **stage.inputs,
    }
    return Saver(model, stage.target, Description(asdict(model.config), stage.tokenizer, facts), settings, source)
