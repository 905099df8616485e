"""The one training loop. It knows no model, data layout or loss: a stage hands it those."""

import math
import signal
import time
from contextlib import nullcontext
from dataclasses import asdict

import numpy as np
import torch

from xihe.console import log
from xihe.devices import autocast, choose_device, choose_dtype, device_name, keep_freed_memory
from xihe.errors import UserError
from xihe.evaluation.loss import mean_loss
from xihe.interfaces import LanguageModel, Samples
from xihe.training.compiler import compile_if_worthwhile
from xihe.training.gradient import Accumulator, Update, updates
from xihe.training.interrupts import StopRequest, deferred_signals
from xihe.training.objective import Objective
from xihe.training.optim import Optimizer
from xihe.training.options import TrainOptions
from xihe.training.plan import Plan
from xihe.training.progress import Interval, Progress
from xihe.training.ranks import Ranks, join_ranks
from xihe.training.report import Report
from xihe.training.saver import Saver
from xihe.training.stage import Stage


def fit(
    model: LanguageModel, train: Samples, validation: Samples, objective: Objective, options: TrainOptions, stage: Stage
) -> None:
    """Train `model` and write it as `stage.target`, resuming if an earlier run of it was interrupted."""
    device = choose_device(options.device)
    if device.type == "cpu":
        keep_freed_memory()
    model.gradient_checkpointing = options.gradient_checkpointing
    model.to(device).train()
    with join_ranks(device) as ranks, stage.target.claim() if ranks.rank == 0 else nullcontext():
        ranks.wait()
        _Run(model, train, validation, objective, options, stage, ranks).run()


class _Run:
    def __init__(
        self,
        model: LanguageModel,
        train: Samples,
        validation: Samples,
        objective: Objective,
        options: TrainOptions,
        stage: Stage,
        ranks: Ranks,
    ) -> None:
        self.model, self.train, self.validation, self.objective = model, train, validation, objective
        self.options, self.target, self.ranks = options, stage.target, ranks
        self.device = next(model.parameters()).device
        self.dtype = choose_dtype(options.dtype, self.device)
        self.plan = Plan(len(train), options, ranks.size)
        self.optimizer = Optimizer(model.named_parameters(), options, self.device, self.dtype)
        self.accumulator = Accumulator(model, objective, self.dtype, ranks, options.aux_loss_alpha)
        self.data = {"train": train.summary(), "validation": validation.summary()}
        self.saver = Saver(stage, model, options, self.plan.update_size, self.data)
        self.progress, self.interval = Progress(), Interval()
        self.report: Report | None = None  # only the first rank reports and saves

    def run(self) -> None:
        self._begin()
        status, progress = "failed", self.progress
        try:
            with deferred_signals() as stop:
                stopped_by = self._train(stop)
            status = "interrupted" if stopped_by else "finished"
        except FloatingPointError as error:
            raise UserError(
                f"{error} is not finite after {progress.step} update(s), so nothing more was saved.\n"
                "Try a lower --learning_rate or another --dtype, with --restart."
            ) from None
        finally:
            if self.report:
                self.report.close(status)
        if stopped_by:
            saved = f"Saved at step {progress.step}: the same command resumes." if progress.step else "Nothing to save."
            log(f"Interrupted. {saved}")
            raise SystemExit(128 + stopped_by)
        if self.report:
            self.report.conclude()

    def _train(self, stop: StopRequest) -> int:
        """Returns the signal that stopped it early, or 0."""
        options, plan, stopped_by = self.options, self.plan, 0
        for update in updates(self.train, plan, self.ranks.rank, self.progress.step + 1, options.num_workers):
            stopped_by = self._learn(update, stop)
            step, is_best = self.progress.step, False
            if step == update.step:  # not given up halfway
                validate = len(self.validation) > 0 and plan.validation_due(step, len(self.validation))
                is_best = validate and self._validate()
                if validate or plan.due(step, options.log_interval):
                    self._log(validate)
            if step and (stopped_by or is_best or plan.due(step, options.save_interval)):
                self._save(is_best)
            if stopped_by:
                break
        return stopped_by if self.progress.step < plan.steps else 0

    def _learn(self, update: Update, stop: StopRequest) -> int:
        """One update. Returns the signal that any rank has received, or 0."""
        began = time.perf_counter()
        # Seeded by the step, so that dropout resumes exactly with no generator state to save.
        seeds = np.random.SeedSequence([self.options.seed, update.step, self.ranks.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        sums = self.accumulator.accumulate(update, self.optimizer.backward, give_up=lambda: stop.signal != 0)
        if sums is None:
            return stop.signal
        loss, balance, tokens, stops = self.ranks.sum(torch.cat([sums, sums.new_tensor([stop.signal != 0])]))
        if not math.isfinite(loss):
            raise FloatingPointError("the loss")
        norm = self.optimizer.step(self.plan.learning_rate(update.step))
        if not math.isfinite(norm) and not self.optimizer.overflow_is_expected():
            raise FloatingPointError("the gradient")

        this = Interval(loss, update.terms, balance, update.samples, round(tokens), time.perf_counter() - began)
        self.interval += this
        self.progress.advance(this)
        if self.report:
            self.report.bar.update()
        return (stop.signal or signal.SIGTERM) if stops else 0

    def _validate(self) -> bool:
        """Returns whether these weights are the best so far."""
        with autocast(self.device, self.dtype):
            loss = mean_loss(self.model, self.validation, self.objective, self.options.batch_size, self.ranks)
        if not math.isfinite(loss):
            raise FloatingPointError("the validation loss")
        return self.progress.note_validation(loss)

    def _log(self, validated: bool) -> None:
        if self.report:
            self.report.add(self.interval, validated)
        self.interval = Interval()

    def _save(self, is_best: bool) -> None:
        if self.report:
            state = {"optimizer": self.optimizer.state_dict()}
            state |= {"progress": asdict(self.progress), "interval": asdict(self.interval)}
            self.saver.save(state if self.progress.step < self.plan.steps else None, is_best)
            self.report.write_status("running")

    def _begin(self) -> None:
        options, plan = self.options, self.plan
        state = None if options.restart else self.saver.resume()
        if state:
            self.optimizer.load_state_dict(state["optimizer"])
            self.progress, self.interval = Progress(**state["progress"]), Interval(**state["interval"])
            log(f"Resuming {self.target.label} after step {self.progress.step} (--restart begins afresh)")

        def rehearse() -> None:
            self.accumulator.accumulate(next(updates(self.train, plan, self.ranks.rank, 1)), torch.Tensor.backward)
            self.optimizer.zero_grad()

        tokens = self.data["train"]["tokens"] * plan.epochs / self.ranks.size
        facts = {
            "parameters": sum(weight.numel() for weight in self.model.parameters()),
            "device": device_name(self.device),
            "precision": str(self.dtype).removeprefix("torch."),
            "compiled": compile_if_worthwhile(self.model, options.compile, tokens, rehearse),
            "settings": self.saver.settings,
            "data": self.data,
        }
        if self.ranks.rank == 0:
            if not state:
                self.saver.begin_afresh()
            self.report = Report(self.target, plan, self.progress, self.device, facts)
