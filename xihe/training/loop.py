"""The one training loop. A stage hands it a model, a source of updates and an objective."""

import math
import time
from itertools import islice

import torch
from torch.nn.utils import clip_grad_norm_

from xihe.base import clock
from xihe.base.contention import adapt_to_contention
from xihe.base.devices import autocast, choose_device, choose_dtype, device_of
from xihe.base.interrupts import StopRequest
from xihe.model import XiheForCausalLM
from xihe.training.compiler import compile_model, compiling_pays
from xihe.training.objective import Objective, StepStats
from xihe.training.optim import Optimizer
from xihe.training.optimizer_state import restore_optimizer, store_optimizer
from xihe.training.options import TrainOptions
from xihe.training.pace import Pace, trial_seconds
from xihe.training.parallel import full_tensor, is_sharded, parallelize, process_group, sync_gradients
from xihe.training.plan import Plan
from xihe.training.run import Run, RunResult
from xihe.training.sizing import dry_run_updates, explain_out_of_memory, print_forecast
from xihe.training.stage import Stage
from xihe.training.updates import DatasetUpdates, Update, UpdateSource


def train_step(
    model: XiheForCausalLM, update: Update, objective: Objective, optimizer: Optimizer, plan: Plan, stop: StopRequest
) -> StepStats | None:
    """One update: forward and backward on each of its batches, then clip and step. None if a signal cut it short."""
    device, options, ranks = device_of(model), optimizer.options, plan.ranks
    stats, began = StepStats(), time.perf_counter()
    if not update.batches:  # no rollout was better than another
        return update.stats
    torch.manual_seed(plan.dropout_seed(update.step))

    for index, batch in enumerate(update.batches):
        if stop.signal and ranks.size == 1:  # several ranks have to finish the update together
            return None
        is_real = index < update.num_real_batches  # a rank with fewer batches runs dummies, which count for zero
        with sync_gradients(objective, enabled=batch is update.batches[-1]):  # under DDP, the objective is its wrapper
            with autocast(device, optimizer.dtype):
                loss = objective(model, batch.to(device))  # the forward pass, summed over the batch's targets
            mean = loss.total / update.num_targets  # so the gradient does not depend on the split into batches
            if loss.balance is not None:
                mean = mean + options.aux_loss_alpha * loss.balance.sum() / update.num_samples
            optimizer.scaler.scale(mean * (is_real * ranks.size)).backward()  # ranks average; we want their sum
        stats += StepStats.of_batch(batch, loss, is_real)

    optimizer.unscale()  # only fp16 scales the loss
    norm = full_tensor(clip_grad_norm_(optimizer.weights, options.grad_clip))
    stats, (grad_norm,) = stats.fetch(ranks, device, norm)
    optimizer.step(plan.learning_rate(update.step), skip=not math.isfinite(grad_norm))
    optimizer.zero_grad()

    if not math.isfinite(stats.metrics["loss"].total):
        raise FloatingPointError("the loss")
    if not math.isfinite(grad_norm) and not optimizer.overflow_is_expected():
        raise FloatingPointError("the gradient")
    return update.stats + stats + StepStats(seconds=time.perf_counter() - began)


def time_update(
    model: XiheForCausalLM,
    source: UpdateSource,
    objective: Objective,
    options: TrainOptions,
    dtype: torch.dtype,
    allowance: float,
) -> float:
    """The seconds of an update, from a trial of about `allowance` seconds that leaves the weights as they are."""
    device, ranks = choose_device(options.device), source.plan.ranks
    with process_group(device):
        optimizer = Optimizer(model.to(device).train().named_parameters(), options, device, dtype)
        optimizer.hold_still()
        ends = [clock.command_seconds()]
        for update in source.trial_updates(with_largest=False):
            train_step(model, update, objective, optimizer, source.plan, StopRequest())
            ends.append(clock.command_seconds())
            limit = allowance * (5 if len(ends) == 2 else 1)  # the first update alone would mislead
            if ranks.any(ends[-1] - ends[0] > limit, device):
                break
        steady = ends[len(ends) // 3 :]  # the first updates are slow
        return max(ranks.gather((steady[-1] - steady[0]) / (len(steady) - 1)))


def fit(
    model: XiheForCausalLM,
    source: UpdateSource,
    objective: Objective,
    options: TrainOptions,
    stage: Stage,
    dtype: torch.dtype | None = None,  # from a stage that had to choose it already
) -> RunResult:
    """Train `model` and write it as `stage.target`, resuming if an earlier run of it was interrupted.

    After Ctrl-C or SIGTERM it saves, and raises Interrupted.
    """
    device, plan = choose_device(options.device), source.plan
    dtype = dtype or choose_dtype(options.dtype, device, model.config.hidden_size)
    model.gradient_checkpointing = options.gradient_checkpointing
    pace = Pace(source, options.minutes, device) if options.minutes else None
    if pace and (options.dry_run or not pace.resume(stage.target)):
        with explain_out_of_memory(options):
            seconds = time_update(model, source, objective, options, dtype, trial_seconds(pace.minutes))
        pace.start(seconds, validates_first=stage.start is not None)
    run, run_dir = Run(source, stage.saver(model, source), stage.best, stage.watch, pace), stage.target.run_dir

    with explain_out_of_memory(options), process_group(device), run.claim(dry_run=options.dry_run):
        model.to(device).train()
        if not options.dry_run:
            with autocast(device, dtype):
                source.prepare(model)
            first_loss = run.probe(model, objective, dtype)
        state = {} if options.dry_run else run.resume()
        objective = parallelize(model, objective, options.parallel, plan.ranks)
        optimizer = Optimizer(model.named_parameters(), options, device, dtype)
        restore_optimizer(optimizer, run_dir, state)
        del state  # or its tensors would stay in memory for the whole run
        compiled, is_data = options.compile == "on", isinstance(source, DatasetUpdates)
        if compiled or (
            options.compile == "auto" and is_data and compiling_pays(model, source.total_tokens / plan.ranks.size)
        ):
            compiled = compile_model(model, next(source.updates(first_step=1)), objective, dtype, is_required=compiled)

        if options.dry_run:
            parameters = sum(weight.numel() for weight in model.parameters())
            few = islice(source.trial_updates(True), dry_run_updates(parameters, source.total_tokens, plan.steps))
            timed = [train_step(model, update, objective, optimizer, plan, StopRequest()) for update in few]
            print_forecast(list(filter(None, timed)), plan.steps, source.total_tokens, device)
            return run.result()

        with run.running(dtype, compiled=compiled, sharded=is_sharded(optimizer.weights[0])) as stop:
            if plan.ranks.rank == 0 and (run.step == 0 or run.saver.data_was_misread):
                stage.write_seen(source)
            if stage.start and run.step == 0 and run.has_validation:
                with autocast(device, dtype):
                    run.log_start(source.validate(model, objective))
            run.begin_updates(model, objective, dtype, first_loss)
            for update in adapt_to_contention(source.updates(first_step=run.step + 1)):
                if stats := train_step(model, update, objective, optimizer, plan, stop):  # None if interrupted
                    run.advance(stats)
                    if run.validation_is_due():
                        with autocast(device, dtype):
                            run.add_validation(source.validate(model, objective))
                    if run.log_is_due():
                        run.log()
                    run.keep_pace()
                stopping = run.should_stop(stop)
                run.saver.settle(wait=(saving := run.save_is_due()))  # the save before, if it is still being written
                if saving:
                    run.save({} if run.is_finished else store_optimizer(optimizer, run_dir, run.step))
                if stopping:
                    break
    return run.result()
