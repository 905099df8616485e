"""Fine-tune a student on chats and on a teacher's probabilities: by KL, or across vocabularies by ULD."""

from dataclasses import dataclass, replace

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import choose_device, choose_dtype
from xihe.base.errors import UserError
from xihe.base.flags import option, option_by_origin
from xihe.dataset import train_and_validation
from xihe.objectives.alignment import AlignedDataset
from xihe.objectives.distillation import Distillation, Teacher, TeacherOptions
from xihe.objectives.rollouts import Policy, Rollouts, train_and_validation_prompts
from xihe.training.divergence import distillation_token_loss
from xihe.training.loop import fit
from xihe.training.options import FinetuneOptions
from xihe.training.run import RunResult
from xihe.training.stage import find_start, stage_from
from xihe.training.updates import DatasetUpdates, UpdateSource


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
    learning_rate: float = option_by_origin(5e-4, 1e-4, "peak learning rate", above=0)


def main(options: Options) -> RunResult:
    student, options = find_start(options, options.save_as)
    device, tokenizer = choose_device(options.device), student.tokenizer()
    if options.on_policy:
        prompts = train_and_validation_prompts(options, tokenizer, student.facts().chat, options.max_new_tokens)
    elif options.question_fields and not options.answer_field:
        raise UserError("give --question_fields together with one --answer_field, or add --on_policy")
    else:
        train, validation = train_and_validation("chat", tokenizer, options)
    dtype = choose_dtype(options.dtype, device, student.config().hidden_size)
    if saved := options.find_teacher():
        teacher = Teacher.of(saved, device, dtype)
    else:
        from xihe.hf.models import load_teacher  # imports transformers

        teacher = load_teacher(str(options.teacher_path), device, dtype, options.teacher_4bit)

    same = teacher.shares_tokens_with(tokenizer)
    if options.on_policy and not same:
        raise UserError(
            f"--on_policy needs a teacher with the student's vocabulary and chat format, unlike {teacher.name}"
        )
    log(f"Teacher: {teacher.name}, with {'the same vocabulary: KL' if same else 'another vocabulary or format: ULD'}")
    start, stage = stage_from(
        student, options.save_as or "Distill" + ("-OnPolicy" if options.on_policy else "" if same else "-ULD")
    )
    if saved and saved.name == start.name and saved.is_rewritten_by(stage.target):
        raise UserError(f"this run would replace its own teacher, {saved.label}. Choose another --save_as")
    if not same:
        train, validation = (
            AlignedDataset.of(
                data, tokenizer, teacher.tokenizer, teacher.context, options.skip_bad_rows, options.fields
            )
            for data in (train, validation)
        )
    model = start.load(options.dropout, options.rope_theta)
    temperature = options.temperature or (2.0 if same and not options.on_policy else 1.0)
    objective = Distillation(teacher, temperature, options.alpha, options.on_policy)
    watch = distillation_token_loss(objective.alpha, objective.temperature)
    stage = replace(stage, inputs={"teacher": teacher.fingerprint}, watch=watch)
    source: UpdateSource
    if options.on_policy:
        policy = Policy(model, tokenizer, start.facts().chat, dtype, options.max_new_tokens, temperature=1.0)
        source = Rollouts(policy, *prompts, options, stage.target)
    else:
        source = DatasetUpdates(train, validation, options)
    return fit(model, source, objective, options, stage, dtype)


if __name__ == "__main__":
    run(main, Options)
