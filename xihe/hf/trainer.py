"""transformers' Trainer makes the updates. The learning rates, logs, validation and files are those of a native run."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from xihe.base.devices import autocast, device_of
from xihe.base.errors import UserError, explain_full_disk
from xihe.base.files import read_json
from xihe.base.interrupts import StopRequest
from xihe.dataset import Dataset
from xihe.hf.wrapper import HFModel, pad, padded_inputs
from xihe.store.artifact import Artifact
from xihe.store.weights import check_file, load_trained_weights, trained_weights
from xihe.training.divergence import LOSS, Watch
from xihe.training.objective import Metric, Objective, StepStats
from xihe.training.parallel import process_group
from xihe.training.plan import Plan
from xihe.training.run import Run, RunResult
from xihe.training.saver import Saver
from xihe.training.updates import UpdateSource

IGNORED = -100
_METRICS = {
    "loss": "loss",
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "rewards/chosen": "chosen_reward",
}


def on_one_card(arguments: Any) -> Any:
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or the Trainer would spread over every card, and multiply the batch
    return arguments


def sft_trainer(train: Dataset) -> Callable[..., Any]:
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


class _RunCallback(transformers.TrainerCallback):
    """The Trainer logs after every update. This passes that on to the Run, and its decisions back."""

    def __init__(self, run: Run, stop: StopRequest, validate: Callable[[], dict[str, float]]) -> None:
        self.run, self.stop, self.validate = run, stop, validate
        self.weights = {name: weight.detach().clone() for name, weight in trained_weights(run.saver.model).items()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The Trainer resumes from peft's file, which has P-tuning's prompt but not the encoder that made it.
        load_trained_weights(self.run.saver.model, self.weights)
        self.weights.clear()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:  # the closing summary
            return
        for name, value in (("loss", logs["loss"]), ("gradient", 0 if args.fp16 else logs["grad_norm"])):
            if not math.isfinite(value):
                raise FloatingPointError(f"the {name}")
        run, seconds = self.run, time.perf_counter() - self.began
        metrics = {ours: Metric(logs[theirs], 1) for theirs, ours in _METRICS.items() if theirs in logs}
        run.advance(StepStats(metrics, state.num_input_tokens_seen - run.progress.tokens, seconds))
        if run.validation_is_due():
            run.add_validation(self.validate())
        if run.log_is_due():
            run.log()
        control.should_training_stop |= run.should_stop(self.stop)
        control.should_save = run.save_is_due()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.run.ranks.barrier()
        self.run.save({"folder": f"checkpoint-{state.global_step}"})  # named in resume.pt only now that it is complete


def _arguments(plan: Plan, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    options = plan.options
    if plan.ranks.size == 1:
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
        "save_strategy": "no",  # the Run says when
        "report_to": "none",
        "disable_tqdm": True,
    }


def _check_checkpoint(folder: Path) -> None:
    """The Trainer would take damaged optimizer state, and go on without any that is missing."""
    try:
        for path in {folder / "optimizer.pt", folder / "scheduler.pt", *folder.glob("*.pt*")}:
            check_file(path)
        for path in {folder / "trainer_state.json", *folder.glob("*.json")}:
            read_json(path)
        for path in folder.glob("*.safetensors"):  # it need only open: the weights come from resume.pt
            safe_open(path, "pt")
    except (UserError, OSError, ValueError, SafetensorError):
        raise UserError(f"{path} is missing or damaged. --restart starts over") from None


def fit_with_trainer(
    build: Callable[..., Any],
    model: Any,
    source: UpdateSource,
    objective: Objective,
    target: Artifact,
    dtype: torch.dtype,
    base: dict[str, Any],
    watch: Watch = LOSS,
) -> RunResult:
    """Train with the Trainer that `build` makes, which draws its own batches; `objective` is for validation.

    `base` says what was loaded. It is stored with the result, and a resumed run must have the same.
    """
    device, plan, options = device_of(model), source.plan, source.plan.options
    # The Trainer skips the data that it has seen by counting batches, so their size may not change.
    settings = source.resume_settings() | {"--batch_size": options.batch_size, "ranks": plan.ranks.size, "base": base}
    run = Run(source, Saver(model, target, base, settings), watch=watch)

    def validate() -> dict[str, float]:
        with autocast(device, dtype):
            return source.validate(HFModel(model), objective)

    with process_group(device), run.claim():
        first_loss = run.probe(HFModel(model), objective, dtype)
        if state := run.resume():
            _check_checkpoint(target.run_dir / state["folder"])
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, options.learning_rate, betas=(0.9, 0.95), weight_decay=0.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: plan.learning_rate(min(done + 1, plan.steps)) / options.learning_rate
        )
        with run.running(dtype, compiled=False) as stop:
            plan.ranks.barrier()
            if run.step == 0 and run.has_validation:
                run.log_start(validate())
            run.begin_updates(HFModel(model), objective, dtype, first_loss)
            arguments, callback = _arguments(plan, target.run_dir, device, dtype), _RunCallback(run, stop, validate)
            trainer = build(arguments, model=model, optimizers=(optimizer, schedule), callbacks=[callback])
            trainer.remove_callback(transformers.PrinterCallback)
            with explain_full_disk(target.weights_path):
                trainer.train(resume_from_checkpoint=str(target.run_dir / state["folder"]) if state else None)
    return run.result()
