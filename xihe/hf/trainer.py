"""transformers' Trainer makes the updates. The rates, logs, validation and files are those of a native run."""

import math
import os
import shutil
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xihe.devices import autocast
from xihe.evaluation.loss import mean_loss
from xihe.interfaces import Batch, Samples
from xihe.result import Result
from xihe.training.bookkeeper import Bookkeeper, run_settings
from xihe.training.interrupts import StopRequest
from xihe.training.objective import Loss
from xihe.training.options import RunOptions
from xihe.training.plan import Plan
from xihe.training.progress import Interval
from xihe.training.ranks import Ranks, join_ranks
from xihe.training.saver import Saver
from xihe.weights import load_trained_weights, trained_weights

IGNORED = -100


def padded(batch: Batch) -> dict[str, Tensor]:
    """A batch as transformers takes it. The labels are already shifted: each stands where it is predicted."""
    labels = torch.full_like(batch.input_ids, IGNORED).index_put((batch.target_at,), batch.targets)
    flat = {
        "input_ids": (batch.input_ids, 0),
        "attention_mask": (torch.ones_like(labels), 0),
        "labels": (labels, IGNORED),
    }
    return {
        name: pad_sequence(list(values.split(batch.lengths)), batch_first=True, padding_value=filler)
        for name, (values, filler) in flat.items()
    }


def loss_of(outputs: Any, labels: Tensor, num_items_in_batch: Any = 1) -> Tensor:
    """In place of the model's own loss, which would shift the labels a second time."""
    logits = outputs.logits[:, -labels.size(1) :]  # a soft prompt's positions come first
    supervised = labels != IGNORED
    return F.cross_entropy(logits[supervised].float(), labels[supervised], reduction="sum") / num_items_in_batch


def next_token_loss(model: Any, batch: Batch) -> Loss:
    inputs = padded(batch)
    labels = inputs.pop("labels")
    return Loss(loss_of(model(**inputs), labels), len(batch.targets), None)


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
        tokens = state.num_input_tokens_seen - self.books.progress.tokens
        update = Interval(logs["loss"], 1, tokens=tokens, seconds=time.perf_counter() - self.began)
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
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        max_steps=plan.steps,
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulation_steps,
        max_grad_norm=options.grad_clip,
        seed=options.seed % 2**32,
        use_cpu=device.type == "cpu",
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        activation_checkpointing=options.gradient_checkpointing,
        dataloader_pin_memory=device.type == "cuda",
        remove_unused_columns=False,
        label_names=["labels"],
        logging_steps=1,
        logging_nan_inf_filter=False,  # the filter would show an earlier loss in the place of a NaN
        include_num_input_tokens_seen="non_padding",
        save_strategy="no",  # the bookkeeper says when
        report_to="none",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would spread over every card, and multiply the batch
    return arguments


def fit_with_trainer(
    model: Any,
    train: Samples,
    validation: Samples,
    options: RunOptions,
    target: Result,
    dtype: torch.dtype,
    base: dict[str, Any],
) -> None:
    """`base` says what was loaded. It is stored with the result, and a resumed run must have the same."""
    device = next(model.parameters()).device
    with join_ranks(device) as ranks, target.claim() if ranks.rank == 0 else nullcontext():
        ranks.wait()
        plan = Plan(len(train), options, ranks.size)
        # The Trainer skips the data that it has seen by counting batches, so their size may not change.
        settings = run_settings(options, plan, train, validation)
        settings |= {"--batch_size": options.batch_size, "ranks": ranks.size, "base": base}

        def validate() -> float:
            with autocast(device, dtype):
                return mean_loss(model, validation, next_token_loss, options.batch_size, ranks)

        books = Bookkeeper(plan, Saver(model, target, base, settings), ranks.rank, train, validation, validate)
        state = books.resume()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, options.learning_rate, betas=(0.9, 0.95), weight_decay=0.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: plan.learning_rate(min(done + 1, plan.steps)) / options.learning_rate
        )
        with books.running(device, dtype, compiled=False) as stop:
            ranks.wait()
            trainer = transformers.Trainer(
                model=model,
                args=_arguments(options, plan, target.run_dir, device, dtype),
                train_dataset=range(len(train)),
                data_collator=lambda indices: padded(train.batch(indices)),
                compute_loss_func=loss_of,
                optimizers=(optimizer, schedule),
                callbacks=[_Bridge(books, stop, ranks, device)],
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train(resume_from_checkpoint=state and str(target.run_dir / state["checkpoint"]))
