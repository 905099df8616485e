"""transformers' Trainer makes the updates. The rates, logs, validation and files are those of a native run."""

import math
import os
import shutil
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from xihe.devices import autocast
from xihe.evaluation.loss import measure
from xihe.hf.as_native import AsNative, pad, padded_inputs
from xihe.interfaces import Samples
from xihe.result import Result
from xihe.training.bookkeeper import Bookkeeper, run_settings
from xihe.training.interrupts import StopRequest
from xihe.training.objective import Objective
from xihe.training.options import RunOptions
from xihe.training.plan import Plan
from xihe.training.progress import Interval
from xihe.training.ranks import Ranks, join_ranks
from xihe.training.saver import Saver
from xihe.weights import load_trained_weights, trained_weights

IGNORED = -100
_METRICS = {"rewards/accuracies": "accuracy", "rewards/margins": "margin", "rewards/chosen": "chosen_reward"}  # trl's


def on_one_card(arguments: Any) -> Any:
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or the Trainer would spread over every card, and multiply the batch
    return arguments


def sft_trainer(train: Samples) -> Callable[..., Any]:
    """Our targets are already shifted, each standing where it is predicted. The model's own loss would shift again."""

    def collate(indices: list[int]) -> dict[str, Tensor]:
        batch = train.batch(indices)
        labels = torch.full_like(batch.input_ids, IGNORED).index_put((batch.target_at,), batch.targets)
        return padded_inputs(batch.input_ids, batch.lengths) | {"labels": pad(labels, batch.lengths, IGNORED)}

    def loss(outputs: Any, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:
        logits, wanted = outputs.logits[:, -labels.size(1) :], labels != IGNORED  # a soft prompt's logits come first
        return F.cross_entropy(logits[wanted].float(), labels[wanted], reduction="sum") / num_items_in_batch

    def build(arguments: dict[str, Any], **parts: Any) -> transformers.Trainer:
        args = on_one_card(transformers.TrainingArguments(**arguments, label_names=["labels"]))
        data = {"train_dataset": range(len(train)), "data_collator": collate}
        return transformers.Trainer(args=args, compute_loss_func=loss, **data, **parts)

    return build


class _Bridge(transformers.TrainerCallback):
    """The Trainer logs after every update. This passes that on to the bookkeeper, and its decisions back."""

    def __init__(self, books: Bookkeeper, stop: StopRequest, ranks: Ranks, device: torch.device) -> None:
        self.books, self.stop, self.ranks, self.device = books, stop, ranks, device
        self.weights = {name: weight.detach().clone() for name, weight in trained_weights(books.saver.model).items()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The Trainer resumes from peft's file, which has P-tuning's prompt but not the encoder that made it.
        load_trained_weights(self.books.saver.model, self.weights)
        self.weights.clear()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:  # the closing summary
            return
        for name, value in (("loss", logs["loss"]), ("gradient", 0 if args.fp16 else logs["grad_norm"])):
            if not math.isfinite(value):
                raise FloatingPointError(f"the {name}")
        metrics = {ours: logs[theirs] for theirs, ours in _METRICS.items() if theirs in logs}
        tokens = state.num_input_tokens_seen - self.books.progress.tokens
        update = Interval(logs["loss"], 1, tokens=tokens, seconds=time.perf_counter() - self.began, metrics=metrics)
        (stops,) = self.ranks.sum(torch.tensor([float(self.stop.signal != 0)], device=self.device))
        control.should_save = self.books.after(update, self.stop.agreed(stops))
        control.should_training_stop |= stops > 0

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.ranks.wait()
        current = f"checkpoint-{state.global_step}"  # named in resume.pt only now that it is whole
        self.books.save({"checkpoint": current})
        for folder in Path(args.output_dir).glob("checkpoint-*") if self.ranks.rank == 0 else []:
            if folder.name != current or state.global_step == state.max_steps:
                shutil.rmtree(folder)


def _arguments(options: RunOptions, plan: Plan, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    if plan.ranks == 1:
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    return {
        "output_dir": str(folder),
        "max_steps": plan.steps,
        "per_device_train_batch_size": options.batch_size,
        "gradient_accumulation_steps": options.accumulation_steps,
        "max_grad_norm": options.grad_clip,
        "seed": options.seed % 2**32,
        "use_cpu": device.type == "cpu",
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "activation_checkpointing": options.gradient_checkpointing,
        "dataloader_pin_memory": device.type == "cuda",
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # the filter would show an earlier loss in the place of a NaN
        "include_num_input_tokens_seen": "non_padding",
        "save_strategy": "no",  # the bookkeeper says when
        "report_to": "none",
        "disable_tqdm": True,
    }


def fit_with_trainer(
    build: Callable[..., Any],
    model: Any,
    train: Samples,
    validation: Samples,
    objective: Objective,
    options: RunOptions,
    target: Result,
    dtype: torch.dtype,
    base: dict[str, Any],
) -> None:
    """Train with the Trainer that `build` makes; `objective` is for validation.

    `base` says what was loaded. It is stored with the result, and a resumed run must have the same.
    """
    device = next(model.parameters()).device
    with join_ranks(device) as ranks, target.claim() if ranks.rank == 0 else nullcontext():
        ranks.wait()
        plan = Plan(len(train), options, ranks.size)
        # The Trainer skips the data that it has seen by counting batches, so their size may not change.
        settings = run_settings(options, plan, train, validation)
        settings |= {"--batch_size": options.batch_size, "ranks": ranks.size, "base": base}

        def validate() -> dict[str, float]:
            with autocast(device, dtype):
                return measure(AsNative(model), validation, objective, options.batch_size, ranks)

        books = Bookkeeper(plan, Saver(model, target, base, settings), ranks.rank, train, validation, validate)
        state = books.resume()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, options.learning_rate, betas=(0.9, 0.95), weight_decay=0.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: plan.learning_rate(min(done + 1, plan.steps)) / options.learning_rate
        )
        with books.running(device, dtype, compiled=False) as stop:
            ranks.wait()
            arguments = _arguments(options, plan, target.run_dir, device, dtype)
            bridge = _Bridge(books, stop, ranks, device)
            trainer = build(arguments, model=model, optimizers=(optimizer, schedule), callbacks=[bridge])
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train(resume_from_checkpoint=state and str(target.run_dir / state["checkpoint"]))
