"""Read a task from each path that the user named, and score every model on all, one model in memory at a time."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xihe.base.console import log
from xihe.base.devices import choose_device
from xihe.base.errors import UserError
from xihe.data.fields import Fields
from xihe.data.formats import find_layout
from xihe.data.layouts import parse_record
from xihe.data.prompts import PROMPT_LAYOUTS
from xihe.data.reader import Skipped, read_records
from xihe.data.records import Pair
from xihe.data.sources import find_sources
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import load_data
from xihe.evaluation.answers import Answers
from xihe.evaluation.choices import Choices, holds_choices
from xihe.evaluation.options import EvalOptions
from xihe.evaluation.records import Preferences, Records
from xihe.evaluation.task import Entry, Scores, Task
from xihe.inference.sampling import Decoding, is_greedy
from xihe.model import Experts, XiheForCausalLM
from xihe.objectives.dpo import PAIR_LENGTH
from xihe.store.adapter import StoredAdapter
from xihe.store.find import Saved
from xihe.store.seen import Seen


def _holds(path: Path, fields: Fields) -> str:
    if fields.are_in(path):
        return "documents, chats or pairs" if fields.answer else "prompts"
    if holds_choices(path):
        return "multiple choice"
    columns, keys = find_layout(path, PROMPT_LAYOUTS)
    # Any further key might be a misspelt answer, which the reader of chats will point out.
    return "prompts" if columns and keys <= {*columns, "id", "idx", "system"} else "documents, chats or pairs"


def _task(entry: Entry) -> Task:
    kinds = {_holds(path, entry.options.fields): path for path in entry.files}
    if len(kinds) > 1:
        found = "; ".join(f"{path} holds {kind}" for kind, path in kinds.items())
        raise UserError(f"{entry.path} mixes kinds of data: {found}. Name each on its own")
    if "multiple choice" in kinds:
        return Choices(entry)
    if "prompts" in kinds:
        return Answers(entry)
    options = entry.options
    skipped = Skipped() if options.skip_bad_rows else None
    first = next(read_records(entry.files[0], parse_record, skipped, fields=options.fields, note=lambda _: None), None)
    if isinstance(first, Pair):  # one length whatever the role, so that scores before and after DPO are comparable
        entry = replace(entry, max_seq_len=options.max_seq_len or PAIR_LENGTH)
    data = load_data([str(entry.path)], entry.tokenizer, entry.max_seq_len, None, options.skip_bad_rows, options.fields)
    return Preferences(entry, data) if data.kind == "pair" else Records(entry, data)


def read_tasks(options: EvalOptions, tokenizer: Tokenizer, trained_length: int) -> list[Task]:
    def entries(typed: list[str] | None) -> list[Entry]:
        sources = find_sources(typed, options.fields) if typed else []
        return [Entry(*source, tokenizer, options.max_seq_len or trained_length, options) for source in sources]

    options.check_fields([*(options.data_path or []), *(options.prompts or [])])
    tasks = [*(_task(entry) for entry in entries(options.data_path)), *map(Answers, entries(options.prompts))]
    if (options.answer_format or options.only_reference_answers) and not any(isinstance(t, Answers) for t in tasks):
        raise UserError("a schema or allowed answers hold for what the model writes. Name the file with --prompts")
    return tasks


@dataclass(frozen=True)
class Column:
    """One model's results."""

    saved: Saved
    scores: list[Scores]  # one for each task
    expert_load: list[list[float]]


@dataclass(frozen=True)
class Comparison:
    tasks: list[Task]
    columns: list[Column]
    options: EvalOptions

    def model_names(self) -> list[str]:
        """Without the model's name, when all share it."""
        names = {column.saved.name for column in self.columns}
        shared = f"{names.pop()}-" if len(names) == 1 and len(self.columns) > 1 else ""
        return [column.saved.label.removeprefix(shared) for column in self.columns]

    def data_names(self) -> list[str]:
        """No paths, since a report gets passed on. Files of one name are told apart by their folder."""
        paths = [task.entry.path.resolve() for task in self.tasks]
        names = [path.name for path in set(paths)]
        return [path.name if names.count(path.name) == 1 else f"{path.parent.name}/{path.name}" for path in paths]

    def decoding(self) -> dict[str, Any]:
        """The settings that shaped the answers."""
        settings = {name: getattr(self.options, name) for name in vars(Decoding())}
        unused = [name for name in ("frequency_penalty", "presence_penalty") if not settings[name]]
        if is_greedy(self.options):
            settings["decode_strategy"], unused = "greedy", [*unused, "temperature", "top_k", "top_p", "seed"]
        if self.options.dtype != "auto":
            settings["dtype"] = self.options.dtype
        if self.options.only_reference_answers:
            settings["only_reference_answers"] = True
        return {name: value for name, value in settings.items() if name not in unused} | self.options.answer_format

    def as_json(self) -> dict[str, Any]:
        """`results` has every model on every entry. A lone result is repeated at the top level."""
        results = [
            {"model": column.saved.label, "data": str(task.entry.path), "max_seq_len": task.entry.max_seq_len}
            | task.counts
            | scores
            for column in self.columns
            for task, scores in zip(self.tasks, column.scores, strict=True)
        ]
        main = [result for result in results if "loss" in result] or results
        loads = {column.saved.label: column.expert_load for column in self.columns if column.expert_load}
        everything = {"results": results, "decoding": self.decoding(), "expert_load": loads}
        return (main[0] if len(main) == 1 else {}) | everything


def _seen_by(saved: Saved) -> Seen:
    seen = Seen.by(saved.run_dir)
    if isinstance(saved, StoredAdapter) and not seen.stages:  # its file travelled alone; the base may still tell
        return Seen(Seen.by(saved.base.run_dir).stages, complete=False)
    return seen


def _count_expert_load(model: XiheForCausalLM) -> Tensor:
    """[MoE layers, experts], which from now on counts the tokens that each layer routes to each expert."""
    layers = [module for module in model.modules() if isinstance(module, Experts)]
    load = torch.zeros(len(layers), model.config.num_routed_experts, dtype=torch.float64)
    for counts, experts in zip(load, layers, strict=True):

        def count(_: Experts, inputs: tuple[Tensor, Tensor], counts: Tensor = counts) -> None:
            ends = inputs[1].cpu()  # where each expert's rows stop
            counts += ends.diff(prepend=ends.new_zeros(1))

        experts.register_forward_pre_hook(count)
    return load


def _evaluate(saved: Saved, tasks: list[Task], device: str) -> Column:
    log(f"Evaluating {saved.label}")
    model = saved.load().to(choose_device(device))
    load, seen = _count_expert_load(model), _seen_by(saved)
    try:
        scores = [task.score(model, saved.facts().chat) | task.overlap(seen) for task in tasks]
    except FloatingPointError as error:
        raise UserError(f"{error}: the training of {saved.label} has diverged") from None
    return Column(saved, scores, (load / load.sum(dim=1, keepdim=True)).tolist())


def _set_reference(saved: Saved, tasks: list[Task], device: str) -> None:
    if not (pairs := [task for task in tasks if isinstance(task, Preferences)]):
        raise UserError("--reference is for files of preference pairs")
    model = saved.load().to(choose_device(device))
    for task in pairs:
        task.reference = task.log_probs(model)


def compare(models: list[Saved], reference: Saved | None, tasks: list[Task], options: EvalOptions) -> Comparison:
    if reference:
        _set_reference(reference, tasks, options.device)
    return Comparison(tasks, [_evaluate(saved, tasks, options.device) for saved in models], options)
