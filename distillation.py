"""Fine-tune a student on chats and on a teacher's probabilities: by KL, or across vocabularies by ULD."""

from dataclasses import dataclass, replace

import torch

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import choose_device, choose_dtype
from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.dataset import train_and_validation
from xihe.objectives.alignment import AlignedDataset
from xihe.objectives.distillation import Distillation, Teacher
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_role
from xihe.store.weights import weights_fingerprint
from xihe.training.loop import fit
from xihe.training.options import FinetuneOptions
from xihe.training.run import RunResult
from xihe.training.stage import find_stage, find_start
from xihe.training.updates import DatasetUpdates


@dataclass(kw_only=True)
class Options(FinetuneOptions):
    may_change_on_resume = FinetuneOptions.may_change_on_resume | {"teacher_name", "teacher_role", "teacher_path"}

    model_name: str | None = option(None, "the model to train, if the folder holds several", alias="student_name")
    teacher_name: str | None = option(None, "the teacher: a model in --save_dir")
    teacher_role: str = option("Instruct", "that model's role")
    teacher_path: str | None = option(None, "or a Hugging Face teacher: a folder or hub name")
    teacher_4bit: bool = option(False, "load that one in 4 bits, with bitsandbytes")
    init_from: str = option("Instruct", "the student's role to start from")
    save_as: str | None = option(None, "role to write (default: Distill, or Distill-ULD across vocabularies)")
    temperature: float | None = option(None, "softens both distributions (default: 2 for KL, 1 for ULD)", above=0)
    alpha: float = option(0.5, "weight of the data's own answers; the teacher has the rest", at_least=0, at_most=1)
    learning_rate: float = option(5e-4, "peak learning rate", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.teacher_name) == bool(self.teacher_path) or (self.teacher_4bit and not self.teacher_path):
            raise UserError("name one teacher: --teacher_name, or --teacher_path with or without --teacher_4bit")


def native_teacher(saved: Checkpoint, device: torch.device) -> Teacher:
    model = saved.load().to(device)
    fingerprint, context = weights_fingerprint(model.state_dict()), model.config.max_position_embeddings
    return Teacher(model, saved.label, fingerprint, saved.tokenizer(), context)


def main(options: Options) -> RunResult:
    device, tokenizer = choose_device(options.device), find_start(options).tokenizer()
    train, validation = train_and_validation("chat", tokenizer, options)
    saved = None
    if options.teacher_path:
        from xihe.hf.models import load_teacher  # imports transformers

        teacher = load_teacher(options.teacher_path, device, choose_dtype(options.dtype, device), options.teacher_4bit)
    else:
        saved = find_role(options.save_dir, options.teacher_name, options.teacher_role)
        teacher = native_teacher(saved, device)

    same = teacher.tokenizer.token_map() == tokenizer.token_map()
    log(f"Teacher: {teacher.name}, with {'the same vocabulary: KL' if same else 'another vocabulary: ULD'}")
    start, stage = find_stage(options, options.save_as or ("Distill" if same else "Distill-ULD"))
    if saved and saved.name == start.name and saved.is_rewritten_by(stage.target):
        raise UserError(f"this run would replace its own teacher, {saved.label}. Choose another --save_as")
    if not same:
        train, validation = (
            AlignedDataset.of(data, tokenizer, teacher.tokenizer, teacher.context, options.skip_bad_rows)
            for data in (train, validation)
        )
    model = start.load(options.dropout, options.rope_theta)
    objective = Distillation(teacher, options.temperature or (2.0 if same else 1.0), options.alpha)
    stage = replace(stage, inputs={"teacher": teacher.fingerprint})
    return fit(model, DatasetUpdates(train, validation, options), objective, options, stage)


if __name__ == "__main__":
    run(main, Options)
