"""Where a run starts from, what it writes, and which metric chooses its best weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from xihe.base.errors import UserError
from xihe.base.files import file_fingerprint
from xihe.data.tokenizer import Tokenizer
from xihe.model import XiheForCausalLM
from xihe.store.artifact import IMPORTED, Artifact, Description, RoleFacts
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_role, usual_role
from xihe.store.runs import read_resume_state
from xihe.store.seen import Seen
from xihe.training.options import FinetuneOptions
from xihe.training.run import LOWEST_LOSS, BestMetric
from xihe.training.saver import Saver
from xihe.training.updates import UpdateSource


@dataclass(frozen=True)
class Stage:
    target: Artifact
    tokenizer: Tokenizer
    start: Checkpoint | None = None  # None: random weights
    previous_run: Path | None = None  # the run folder of the starting weights, which knows what they were trained on
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints of what else shapes it, such as a teacher
    best: BestMetric = LOWEST_LOSS

    def saver(self, model: XiheForCausalLM, source: UpdateSource) -> Saver:
        start = self.start
        length = max(source.plan.options.max_seq_len, start.facts().max_seq_len if start else 0)
        origin = start.facts().source if start else None
        still_chats = bool(start and start.is_pretrained() and start.facts().chat)  # CPT does not undo that
        facts = RoleFacts(
            source.summary["train"]["kind"] != "text" or still_chats, length, model.config.rope_theta, origin
        )
        settings = source.resume_settings() | {
            "tokenizer": self.tokenizer.fingerprint,
            "starting role": start.label if start else None,
            "starting weights": file_fingerprint(start.weights_path) if start else None,
            **self.inputs,
        }
        return Saver(model, self.target, Description(model.config, self.tokenizer, facts), settings, start)

    def write_seen(self, source: UpdateSource) -> None:
        """Record what the new weights are trained on, in this run and in those before it."""
        seen = Seen.by(self.previous_run) if self.previous_run else Seen()
        seen.write(self.target.run_dir, source.hashes())


def find_start(options: FinetuneOptions) -> Checkpoint:
    role = options.init_from or usual_role(options.save_dir, options.model_name, options.usual_start)
    start = find_role(options.save_dir, options.model_name, role)
    path = options.tokenizer_path
    if path and (start.is_pretrained() or Tokenizer.load(path).fingerprint != start.tokenizer().fingerprint):
        raise UserError(f"{start.name} keeps the tokenizer that it was trained with. Leave out --tokenizer_path")
    return start


def find_stage(options: FinetuneOptions, save_as: str) -> tuple[Checkpoint, Stage]:
    """The weights to load, and the stage that leads from them to the role `save_as`."""
    start = find_start(options)
    target = start.as_role(save_as)
    if start.is_rewritten_by(target) and (state := read_resume_state(target)):  # what was found is half-trained
        if state["source_dir"]:  # a role trained onto itself: the real start was set aside
            start = replace(start, save_dir=start.save_dir / state["source_dir"])
        elif not options.init_from and state["settings"]["starting role"] == start.as_role(IMPORTED).label:
            start = start.as_role(IMPORTED)  # the default when the run began, before it wrote this role
    return start, Stage(target, start.tokenizer(), start, start.run_dir)
