"""Fine-tune a student on chats and on a teacher's probabilities: by KL, or across vocabularies by ULD."""

from dataclasses import dataclass, replace

import torch

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import choose_device, choose_dtype
from xihe.base.errors import UserError
from xihe.base.flags import option, option_by_origin
from xihe.dataset import train_and_validation
from xihe.model import XiheForCausalLM
from xihe.objectives.alignment import AlignedDataset
from xihe.objectives.distillation import Distillation, Teacher, TeacherOptions
from xihe.objectives.rollouts import Policy, Rollouts, train_and_validation_prompts
from xihe.store.checkpoint import Checkpoint
from xihe.training.divergence import distillation_token_loss
from xihe.training.loop import fit
from xihe.training.options import FinetuneOptions
from xihe.training.run import RunResult
from xihe.training.stage import Stage, find_start, stage_from
from xihe.training.updates import DatasetUpdates


@dataclass(kw_only=True)
class Options(TeacherOptions, FinetuneOptions):
    may_change_on_resume = FinetuneOptions.may_change_on_resume | {"teacher_name", "teacher_role", "teacher_path"}
    usual_start, needs_answers = "Instruct", False

    model_name: str | None = option(None, "the model to train, if the folder holds several", alias="student_name")
    init_from: str = option("", "the student's role to start from (default: Instruct, or else the imported weights)")
    save_as: str | None = option(None, "role to write (default: Distill, Distill-ULD or Distill-OnPolicy)")
    temperature: float | None = option(None, "softens both distributions (default: 2 for KL, otherwise 1)", above=0)
    alpha: float = option(0.5, "weight of the data's own answers; the teacher has the rest", at_least=0, at_most=1)
    on_policy: bool = option(False, "the student answers the questions, and the teacher scores each of its tokens")
    max_new_tokens: int = option(128, "longest of those answers", at_least=1)
    learning_rate: float = option_by_origin(
        5e-4, 1e-4, "peak learning rate; with --on_policy, a fifth of the default", above=0
    )


def load_teacher(options: Options, student: Checkpoint) -> tuple[Teacher, torch.dtype]:
    """Also the precision that both models work in."""
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device, student.config().hidden_size)
    if saved := options.find_teacher():
        return Teacher.of(saved, device, dtype), dtype
    from xihe.hf import models  # imports transformers

    return models.load_teacher(str(options.teacher_path), device, dtype, options.teacher_4bit), dtype


def stage_under(teacher: Teacher, student: Checkpoint, role: str, options: Options) -> tuple[XiheForCausalLM, Stage]:
    start, stage = stage_from(student, options.save_as or role)
    if (saved := options.find_teacher()) and saved.name == start.name and saved.is_rewritten_by(stage.target):
        raise UserError(f"this run would replace its own teacher, {saved.label}. Choose another --save_as")
    return start.load(options.dropout, options.rope_theta), replace(stage, inputs={"teacher": teacher.fingerprint})


def on_given_answers(student: Checkpoint, options: Options) -> RunResult:
    if options.question_fields and not options.answer_field:
        raise UserError("give --question_fields together with one --answer_field, or add --on_policy")
    tokenizer = student.tokenizer()
    train, validation = train_and_validation("chat", tokenizer, options)
    teacher, dtype = load_teacher(options, student)
    same = teacher.shares_tokens_with(tokenizer)
    log(f"Teacher: {teacher.name}, with {'the same vocabulary: KL' if same else 'another vocabulary or format: ULD'}")
    model, stage = stage_under(teacher, student, "Distill" if same else "Distill-ULD", options)
    if not same:
        sides = tokenizer, teacher.tokenizer, teacher.context, options.skip_bad_rows, options.fields
        train, validation = AlignedDataset.of(train, *sides), AlignedDataset.of(validation, *sides)
    objective = Distillation(teacher, options.temperature or (2.0 if same else 1.0), options.alpha)
    stage = replace(stage, watch=distillation_token_loss(objective.alpha, objective.temperature))
    return fit(model, DatasetUpdates(train, validation, options), objective, options, stage, dtype)


def on_own_answers(student: Checkpoint, options: Options) -> RunResult:
    tokenizer, is_chat = student.tokenizer(), student.facts().chat
    prompts = train_and_validation_prompts(options, tokenizer, is_chat, options.max_new_tokens)
    teacher, dtype = load_teacher(options, student)
    if not teacher.shares_tokens_with(tokenizer):
        raise UserError(f"--on_policy needs a teacher with the student's vocabulary and format, unlike {teacher.name}")
    log(f"Teacher: {teacher.name}")
    model, stage = stage_under(teacher, student, "Distill-OnPolicy", options)
    policy = Policy(model, tokenizer, is_chat, dtype, options.max_new_tokens, temperature=1.0)
    objective = Distillation(teacher, options.temperature or 1.0, alpha=0.0, on_policy=True)
    stage = replace(stage, watch=distillation_token_loss(objective.alpha, objective.temperature))
    return fit(model, Rollouts(policy, *prompts, options, stage.target), objective, options, stage, dtype)


def main(options: Options) -> RunResult:
    given_rate = options.learning_rate
    student, options = find_start(options, options.save_as)
    if options.on_policy:
        return on_own_answers(student, replace(options, learning_rate=given_rate or options.learning_rate / 5))
    return on_given_answers(student, options)


if __name__ == "__main__":
    run(main, Options)
