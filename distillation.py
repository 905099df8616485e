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
from xihe.training.divergence import distillation_token_loss
from xihe.training.loop import fit
from xihe.training.options import FinetuneOptions
from xihe.training.run import RunResult
from xihe.training.stage import find_start, stage_from
from xihe.training.updates import DatasetUpdates


@dataclass(kw_only=True)
class Options(TeacherOptions, FinetuneOptions):
    may_change_on_resume = FinetuneOptions.may_change_on_resume | {"teacher_name", "teacher_role", "teacher_path"}
    usual_start = "Instruct"

    model_name: str | None = option(None, "the model to train, if the folder holds several", alias="student_name")
    init_from: str = option("", "the student's role to start from (default: Instruct, or else the imported weights)")
    save_as: str | None = option(None, "role to write (default: Distill, or Distill-ULD across vocabularies)")
    temperature: float | None = option(None, "softens both distributions (default: 2 for KL, 1 for ULD)", above=0)
    alpha: float = option(0.5, "weight of the data's own answers; the teacher has the rest", at_least=0, at_most=1)
    learning_rate: float = option_by_origin(5e-4, 1e-4, "peak learning rate", above=0)


def main(options: Options) -> RunResult:
    student, options = find_start(options, options.save_as)
    device, tokenizer = choose_device(options.device), student.tokenizer()
    train, validation = train_and_validation("chat", tokenizer, options)
    dtype = choose_dtype(options.dtype, device, student.config().hidden_size)
    if saved := options.find_teacher():
        teacher = Teacher.of(saved, device, dtype)
    else:
        from xihe.hf.models import load_teacher  # imports transformers

        teacher = load_teacher(str(options.teacher_path), device, dtype, options.teacher_4bit)

    same = teacher.shares_tokens_with(tokenizer)
    log(f"Teacher: {teacher.name}, with {'the same vocabulary: KL' if same else 'another vocabulary or format: ULD'}")
    start, stage = stage_from(student, options.save_as or ("Distill" if same else "Distill-ULD"))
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
    objective = Distillation(teacher, options.temperature or (2.0 if same else 1.0), options.alpha)
    watch = distillation_token_loss(objective.alpha, objective.temperature)
    stage = replace(stage, inputs={"teacher": teacher.fingerprint}, watch=watch)
    return fit(model, DatasetUpdates(train, validation, options), objective, options, stage, dtype)


if __name__ == "__main__":
    run(main, Options)
