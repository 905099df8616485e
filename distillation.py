"""Fine-tune a student on chats and on a teacher's probabilities: by KL, or across vocabularies by ULD."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from dataset import train_and_validation
from model import XiheForCausalLM
from xihe.checkpoint import Checkpoint
from xihe.cli import option, run
from xihe.console import log
from xihe.devices import choose_device, choose_dtype
from xihe.distillation.objective import Distillation
from xihe.distillation.teacher import Teacher
from xihe.distillation.two_sided import TwoSided
from xihe.errors import UserError
from xihe.interfaces import Samples
from xihe.training.loop import fit
from xihe.training.options import FinetuneOptions
from xihe.training.stage import find_source, find_start
from xihe.weights import weights_fingerprint


@dataclass(kw_only=True)
class Options(FinetuneOptions):
    student_name: str | None = option(None, "the model to train; the same as --model_name")
    teacher_name: str | None = option(None, "the teacher: a model in --save_dir")
    teacher_role: str = option("Instruct", "that model's role")
    teacher_path: str | None = option(None, "or a Hugging Face teacher: a folder or hub name")
    teacher_4bit: bool = option(False, "load that one in 4 bits, with bitsandbytes")
    init_from: str = option("Instruct", "the student's role to start from")
    save_as: str | None = option(None, "role to write (default: Distill, or Distill-ULD across vocabularies)")
    temperature: float | None = option(None, "softens both distributions (default: 2 for KL, 1 for ULD)", above=0)
    alpha: float = option(0.5, "weight of the data's own answers; the teacher has the rest", at_least=0, at_most=1)
    learning_rate: float = option(5e-4, "the peak rate", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.teacher_name) == bool(self.teacher_path) or (self.teacher_4bit and not self.teacher_path):
            raise UserError("name one teacher: --teacher_name, or --teacher_path with or without --teacher_4bit")
        if len({self.student_name, self.model_name} - {None}) > 1:
            raise UserError("--student_name and --model_name name different models. Give one")
        self.model_name = self.student_name or self.model_name


def native_teacher(saved: Checkpoint, device: torch.device) -> Teacher:
    model = saved.load(XiheForCausalLM.from_state).to(device)
    return Teacher(
        saved.label,
        weights_fingerprint(model.state_dict()),
        saved.tokenizer(),
        model.config.max_position_embeddings,
        states=lambda batch: model(batch.input_ids, batch.lengths, logits_at=batch.target_at, head=False).logits,
        head=lambda states: F.linear(states, model.embed_tokens.weight),
    )


def main(options: Options) -> None:
    device, tokenizer = choose_device(options.device), find_source(options).tokenizer()
    chats, held_out = train_and_validation("chat", tokenizer, options)
    saved = None
    if options.teacher_path:
        from xihe.hf.as_native import load_teacher  # imports transformers

        teacher = load_teacher(options.teacher_path, device, choose_dtype(options.dtype, device), options.teacher_4bit)
    else:
        saved = Checkpoint.find(options.save_dir, options.teacher_name, options.teacher_role)
        teacher = native_teacher(saved, device)

    same = teacher.tokenizer.token_map() == tokenizer.token_map()
    log(f"Teacher: {teacher.name}, with {'the same vocabulary: KL' if same else 'another vocabulary: ULD'}")
    source, stage = find_start(options, options.save_as or ("Distill" if same else "Distill-ULD"))
    if saved and saved.name == source.name and saved.is_rewritten_by(stage.target):
        raise UserError(f"this run would replace its own teacher, {saved.label}. Choose another --save_as")
    train: Samples = chats
    validation: Samples = held_out
    if not same:
        train, validation = (
            TwoSided(data, tokenizer, teacher.tokenizer, teacher.context, options.skip_bad_rows)
            for data in (chats, held_out)
        )
    model = source.load(XiheForCausalLM.from_state, dropout=options.dropout, rope_theta=options.rope_theta)
    objective = Distillation(teacher, options.temperature or (2.0 if same else 1.0), options.alpha)
    fit(model, train, validation, objective, options, replace(stage, inputs={"teacher": teacher.fingerprint}))


if __name__ == "__main__":
    run(main, Options)
