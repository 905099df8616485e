"""Where a run starts from, what it writes, and which metric chooses its best weights."""

from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from xihe.base.console import advice, log
from xihe.base.errors import UserError
from xihe.base.files import file_fingerprint
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import Pairs
from xihe.model import XiheForCausalLM
from xihe.store.artifact import IMPORTED, Artifact, Description, RoleFacts
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_model, find_role, usual_role
from xihe.store.lineage import descends_from
from xihe.store.runs import read_resume_state
from xihe.store.seen import Seen
from xihe.training.divergence import LOSS, Watch
from xihe.training.options import FinetuneOptions
from xihe.training.run import LOWEST_LOSS, BestMetric
from xihe.training.saver import Saver
from xihe.training.updates import DatasetUpdates, UpdateSource

OptionsT = TypeVar("OptionsT", bound=FinetuneOptions)
SHORTEST_CONTEXT = 128  # a new model gets this much even from one-line documents, or no prompt would fit


def _longest_sample(source: UpdateSource) -> int:
    """The most tokens in a sample that the run draws, with its last target."""
    plan = source.plan
    if not isinstance(source, DatasetUpdates):  # its samples do not exist yet
        return source.summary["train"]["longest"]
    sides = [source.train.chosen, source.train.rejected] if isinstance(source.train, Pairs) else [source.train]
    lengths = np.max([side.samples["length"] for side in sides], axis=0)
    longest, longest_of_all = 0, lengths.max()
    for step in chain([1], source.whole_steps()):
        longest = max(longest, int(lengths[plan.samples_of(step)].max()))
        if longest == longest_of_all:  # in a large corpus, at once
            break
    return min(plan.options.max_seq_len, 1 + longest)


@dataclass(frozen=True)
class Stage:
    target: Artifact
    tokenizer: Tokenizer
    start: Checkpoint | None = None  # None: random weights
    previous_run: Path | None = None  # the run folder of the starting weights, which knows what they were trained on
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints of what else shapes it, such as a teacher
    best: BestMetric = LOWEST_LOSS
    watch: Watch = LOSS
    adapter_length: int = 0  # the trained length of an adapter that was merged into the starting weights
    extends_context: bool = False  # to --max_seq_len

    def _facts(self, model: XiheForCausalLM, source: UpdateSource) -> RoleFacts:
        chats, allowed = source.summary["train"]["kind"] != "text", source.plan.options.max_seq_len
        before = self.start.facts() if self.start else RoleFacts(False, min(allowed, SHORTEST_CONTEXT), 0)
        length = max(before.max_seq_len, self.adapter_length, longest := _longest_sample(source))
        if self.extends_context and longest < allowed:
            raise UserError(
                f"the longest document in this run's {source.plan.steps:,} updates has {longest:,} tokens, so none "
                f"would teach a context of {allowed:,}. Give more long documents, or a lower --max_seq_len"
            )
        if not self.start and length < allowed:
            log(f"The samples are short, so the model's context is {length:,} tokens, not {allowed:,}.")
        if before.chat and not chats:
            log(f"{self.target.label} stays a chat model. Documents wear its answers down: full_sft.py restores them.")
        return RoleFacts(chats or before.chat, length, model.config.rope_theta, before.source, model.config.yarn)

    def saver(self, model: XiheForCausalLM, source: UpdateSource) -> Saver:
        start, description = self.start, Description(model.config, self.tokenizer, self._facts(model, source))
        settings = source.resume_settings() | {
            "tokenizer": self.tokenizer.fingerprint,
            "starting role": start.label if start else None,
            "starting weights": file_fingerprint(start.weights_path) if start else None,
            **self.inputs,
        }
        return Saver(model, self.target, description, settings, start)

    def write_seen(self, source: UpdateSource) -> None:
        """Record what the new weights are trained on, in this run and in those before it."""
        seen = Seen.by(self.previous_run) if self.previous_run else Seen()
        seen.write(self.target.run_dir, source.hashes())


def _default_start(options: FinetuneOptions, save_as: str | None) -> tuple[str, str]:
    """A role, and why it is not the one that might be expected."""
    name = find_model(options.save_dir, options.model_name)
    usual = Checkpoint(options.save_dir, name, usual_role(options.save_dir, name, options.usual_start))
    later = options.later_start
    if save_as and (not options.restart or save_as == usual.role):  # or else the usual role is itself half-trained
        state = read_resume_state(usual.as_role(save_as), settings_only=True)
        role = (state["settings"]["starting role"] or "").removeprefix(f"{name}-") if state else None
        if role and role in (options.usual_start, IMPORTED, later):
            return role, ""  # the default when the interrupted run began
    if not later or later not in usual.roles():
        return usual.role, ""
    if not usual.weights_path.exists() or descends_from(usual.as_role(later), usual):
        return later, f" (--init_from {usual.role} leaves {later} out)"
    return usual.role, f", since {later} is not known to descend from it (--init_from {later} uses that anyway)"


def find_start(options: OptionsT, save_as: str | None = None, merged: str = "") -> tuple[Checkpoint, OptionsT]:
    """The starting role, and the options with the defaults that suit it. `merged` names an adapter that is added."""
    role, remark = (options.init_from, "") if options.init_from else _default_start(options, save_as)
    start = find_role(options.save_dir, options.model_name, role)
    path = options.tokenizer_path
    if path and (start.is_pretrained() or Tokenizer.load(path).fingerprint != start.tokenizer().fingerprint):
        raise UserError(f"{start.name} keeps the tokenizer that it was trained with. Leave out --tokenizer_path")
    log(f"Starting from {start.label}" + (f", with {merged} merged in" if merged else advice(remark)))
    return start, options.with_defaults_for(start)


def stage_from(start: Checkpoint, save_as: str) -> tuple[Checkpoint, Stage]:
    """The weights to load, and the stage that leads from them to the role `save_as`."""
    target = start.as_role(save_as)
    state = read_resume_state(target, settings_only=True) if start.is_rewritten_by(target) else None
    if state and state["source_dir"]:  # a role trained onto itself is half-trained: the real start was set aside
        start = replace(start, save_dir=start.save_dir / state["source_dir"])
    return start, Stage(target, start.tokenizer(), start, start.run_dir)
