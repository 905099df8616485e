"""alpha x cross-entropy + (1 - alpha) x the distance from the teacher's distribution, on answer tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.data.batch import Batch
from xihe.data.tokenizer import Tokenizer
from xihe.inference.batch import CausalLM
from xihe.model import XiheForCausalLM
from xihe.objectives.alignment import AlignedBatch
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import ModelOptions, find_role, usual_role
from xihe.store.weights import Fingerprint
from xihe.training.objective import Loss, Metric

LOGITS_PER_CHUNK = 2**23  # 32 MB: 55 positions of a 150,000-token vocabulary


@dataclass(kw_only=True)
class TeacherOptions(ModelOptions):
    teacher_name: str | None = option(None, "the teacher: a model in --save_dir")
    teacher_role: str | None = option(None, "that model's role (default: Instruct, or else the imported weights)")
    teacher_path: str | None = option(None, "or a Hugging Face teacher: a folder or hub name")
    teacher_4bit: bool = option(False, "load that one in 4 bits, with bitsandbytes")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.teacher_name) == bool(self.teacher_path) or (self.teacher_4bit and not self.teacher_path):
            raise UserError("name one teacher: --teacher_name, or --teacher_path with or without --teacher_4bit")

    def find_teacher(self) -> Checkpoint | None:
        """None for a Hugging Face teacher."""
        if not self.teacher_name:
            return None
        role = self.teacher_role or usual_role(self.save_dir, self.teacher_name, "Instruct")
        return find_role(self.save_dir, self.teacher_name, role)


@dataclass(frozen=True)
class Teacher:
    """A frozen model, whose logits come a few rows at a time."""

    model: CausalLM
    name: str
    fingerprint: str
    tokenizer: Tokenizer
    context: int  # the most tokens that it can read

    @classmethod
    def of(cls, saved: Checkpoint, device: torch.device, dtype: torch.dtype) -> "Teacher":
        fingerprint = Fingerprint()
        model = saved.load(dtype=dtype, fingerprint=fingerprint).to(device)
        context = max(model.config.max_position_embeddings, saved.facts().max_seq_len)
        return cls(model, saved.label, str(fingerprint), saved.tokenizer(), context)

    def shares_tokens_with(self, student: Tokenizer) -> bool:
        """Whether the teacher can read the student's batches: each id means the same, in a format that it knows."""
        same_format = student.chat_format is None or student.format.template == self.tokenizer.format.template
        return same_format and self.tokenizer.token_map() == student.token_map()

    @property
    def chunk_size(self) -> int:
        return max(1, LOGITS_PER_CHUNK // self.tokenizer.vocab_size)

    @torch.no_grad()
    def logits(self, batch: Batch) -> Iterator[Tensor]:
        """[chunk_size, vocabulary] in fp32, target after target. Columns that only pad the head are left out."""
        hidden, _ = self.model.hidden_states(batch.input_ids, batch.lengths, at=batch.target_at)
        for chunk in hidden.split(self.chunk_size):
            yield self.model.head(chunk)[:, : self.tokenizer.vocab_size].float()


def kl_divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(teacher || student) over rows of logits, summed. T^2 keeps its gradient's size as T grows (Hinton, 2015)."""
    log_p, log_q = (teacher / temperature).log_softmax(-1), (student / temperature).log_softmax(-1)
    return temperature**2 * F.kl_div(log_q, log_p, reduction="sum", log_target=True)


def reverse_kl(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(student || teacher). It punishes what the teacher would not say, and not what the student leaves unsaid."""
    return kl_divergence(teacher, student, temperature)


def sorted_distance(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """ULD (Boizard et al., 2024): the L1 distance between the two distributions, each sorted, summed over rows.

    The smaller vocabulary counts as padded with zeros, so all of the larger one's remaining mass is distance.
    """
    size = min(student.size(1), teacher.size(1))
    p, q = (largest((logits / temperature).softmax(-1), size) for logits in (teacher, student))
    larger = p if teacher.size(1) > size else q if student.size(1) > size else None
    return (p - q).abs().sum() + (0 if larger is None else (1 - larger.sum(-1)).sum())


def largest(probs: Tensor, count: int) -> Tensor:
    """probs.topk(count).values. On a CPU, NumPy sorts plain numbers up to ten times faster than torch."""
    if not probs.is_cpu or probs.dtype != torch.float32:
        return probs.topk(count).values
    if not probs.requires_grad:
        return torch.from_numpy(np.sort(probs.numpy()))[:, -count:].flip(1)
    # The gradient needs the order. A positive float's bits sort as it does, and carry its index along below them.
    keys = (probs.detach().view(torch.int32).long() << 32).add_(torch.arange(probs.size(1)))
    keys.numpy().sort()
    return probs.gather(1, keys[:, -count:].flip(1) & 0xFFFFFFFF)


@dataclass(frozen=True)
class Distillation:
    """KL on a Batch, which both models read; ULD on an AlignedBatch, where each reads its own tokens."""

    teacher: Teacher
    temperature: float
    alpha: float
    on_policy: bool = False  # the batches hold the student's own answers (Agarwal et al., 2024)

    def __call__(self, model: XiheForCausalLM, batch: Batch) -> Loss:
        logits, balance = model(batch.input_ids, batch.lengths, logits_at=batch.target_at)
        logits = logits.float()
        sums = {"ce": F.cross_entropy(logits, batch.targets, reduction="sum")}
        name, distance, teacher_batch = "kl", reverse_kl if self.on_policy else kl_divergence, batch
        if isinstance(batch, AlignedBatch):
            name, distance, teacher_batch, logits = "uld", sorted_distance, batch.teacher, logits[batch.paired]
            sums["paired"] = logits.new_full((), len(logits))
        logits = logits[:, : model.num_tokens]
        chunks = zip(logits.split(self.teacher.chunk_size), self.teacher.logits(teacher_batch), strict=True)
        sums[name] = torch.stack([distance(student, teacher, self.temperature) for student, teacher in chunks]).sum()
        if self.on_policy:
            return Loss(sums[name], len(batch.targets), balance)
        metrics = {name: Metric(total, len(batch.targets)) for name, total in sums.items()}
        return Loss(self.alpha * sums["ce"] + (1 - self.alpha) * sums[name], len(batch.targets), balance, metrics)
