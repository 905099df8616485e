import math

import pytest
import torch
import transformers

import distillation
from tests.support import (
    MOE,
    SMOL,
    assert_same_weights,
    interrupted,
    random_model,
    save_model,
)
from xihe.base.errors import UserError
from xihe.dataset import load_data
from xihe.hf.models import load_teacher
from xihe.objectives import distillation as teacher_module
from xihe.objectives.alignment import AlignedDataset
from xihe.objectives.distillation import Distillation, Teacher, kl_divergence, largest, sorted_distance
from xihe.store.runs import read_metrics

CPU = torch.device("cpu")


def logits_for(*rows, temperature=1):
    return torch.tensor(rows).log() * temperature


def test_kl_equals_a_value_worked_out_by_hand():
    student, teacher = (
        logits_for([0.25, 0.75], [0.5, 0.5], temperature=2),
        logits_for([0.5, 0.5], [0.9, 0.1], temperature=2),
    )
    by_hand = 0.5 * math.log(2) + 0.5 * math.log(2 / 3) + 0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    assert kl_divergence(student, teacher, 2).item() == pytest.approx(4 * by_hand)


def test_uld_equals_a_value_worked_out_by_hand_with_the_larger_vocabularys_tail():
    small, large = logits_for([0.3, 0.7]), logits_for([0.1, 0.2, 0.4, 0.3])
    by_hand = (0.7 - 0.4) + (0.3 - 0.3) + 0.2 + 0.1
    assert [sorted_distance(a, b, 1).item() for a, b in ((small, large), (large, small))] == pytest.approx(
        [by_hand] * 2
    )


def teacher_of(model, folder):
    return Teacher.of(save_model(model, folder), CPU, torch.float32)


def test_the_loss_is_a_mean_over_answer_tokens_whatever_the_batch_or_chunks(tmp_path, chats, tokenizer, monkeypatch):
    student, wise = random_model(0, vocab_size=6400), random_model(1, vocab_size=6400, **MOE)
    data, objective = load_data([chats], tokenizer, 64), Distillation(teacher_of(wise, tmp_path), 2.0, 0.3)
    terms = []
    for tokens, is_target in (data[0], data[7]):
        ids = torch.tensor(tokens[:-1])
        for at in is_target[1:].nonzero()[0]:
            p, q = ((model(ids).logits[at] / 2).softmax(0) for model in (wise, student))
            ce = -student(ids).logits[at].log_softmax(0)[tokens[at + 1]]
            terms.append(0.3 * ce + 0.7 * 4 * (p * (p / q).log()).sum())
    for rows, chunk in (([0, 7], 2**23), ([7, 0, 0, 7], 3 * 6400)):
        monkeypatch.setattr(teacher_module, "LOGITS_PER_CHUNK", chunk)
        loss = objective(student, data.batch(rows))
        torch.testing.assert_close(loss.total / loss.num_targets, torch.stack(terms).mean(), rtol=1e-4, atol=0)


def test_uld_is_zero_for_identical_models_and_only_for_them(tmp_path, chats, tokenizer):
    model = random_model(vocab_size=6400)
    batch = AlignedDataset.of(load_data([chats], tokenizer, 64), tokenizer, tokenizer, 64, False).batch(range(8))
    objective = Distillation(teacher_of(model, tmp_path), 2.0, 0.0)
    loss = objective(model, batch)
    assert loss.total.item() == pytest.approx(0, abs=1e-5) and loss.metrics["paired"].total == loss.num_targets
    assert objective(random_model(1, vocab_size=6400), batch).total > 0.1


def distil(folder, data, **settings):
    defaults = {"log_interval": 1, "device": "cpu", "batch_size": 4, "model_name": "Random"}
    distillation.main(distillation.Options(save_dir=folder, data_path=[data], **defaults | settings))


@pytest.fixture
def classroom(tuned, tmp_path):
    """A random student beside the model that knows the chats by heart."""
    for path in tuned.save_dir.glob(f"{tuned.name}-*"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    return save_model(random_model(vocab_size=6400, **MOE), tmp_path).as_role("Distill")


def test_a_student_learns_the_teachers_answers_from_its_probabilities_alone(classroom, tuned, chats):
    distil(classroom.save_dir, chats, teacher_name=tuned.name, alpha=0.0, epochs=30, learning_rate=5e-3)
    rows = read_metrics(classroom.run_dir)
    assert rows[-1]["kl"] < rows[0]["kl"] / 3 and rows[-1]["ce"] < rows[0]["ce"] / 3


def test_an_export_teaches_exactly_as_its_native_model_does(classroom, tuned, exported, chats):
    distil(classroom.save_dir, chats, teacher_path=str(exported))
    distil(classroom.save_dir, chats, teacher_name=tuned.name, save_as="Native")
    losses = [[row["kl"] for row in read_metrics(role.run_dir)] for role in (classroom, classroom.as_role("Native"))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_run_resumes_exactly_but_not_with_another_teacher(classroom, tuned, chats):
    settings = {"teacher_name": tuned.name, "epochs": 2}
    distil(classroom.save_dir, chats, **settings, save_as="Unbroken")
    with interrupted(2):
        distil(classroom.save_dir, chats, **settings)
    with pytest.raises(UserError, match="teacher: was"):
        distil(classroom.save_dir, chats, **settings, teacher_role="Base")
    distil(classroom.save_dir, chats, **settings)
    assert_same_weights(classroom, classroom.as_role("Unbroken"))


def test_a_real_foreign_teacher_is_matched_by_uld_and_read_in_chunks(classroom, chats, tokenizer, monkeypatch):
    monkeypatch.setattr(teacher_module, "LOGITS_PER_CHUNK", 5 * 49152)
    teacher = load_teacher(SMOL, CPU, torch.float32, False)
    monkeypatch.setattr("xihe.hf.models.load_teacher", lambda *_: teacher)
    batch = (
        AlignedDataset.of(load_data([chats], tokenizer, 64), tokenizer, teacher.tokenizer, 512, False)
        .batch([7, 5])
        .teacher
    )
    chunks = list(teacher.logits(batch))
    assert len(chunks) > 1 and max(map(len, chunks)) == 5
    whole = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    unpadded = torch.cat([whole(ids[None]).logits[0] for ids in batch.input_ids.split(batch.lengths)])
    torch.testing.assert_close(torch.cat(chunks), unpadded[batch.target_at], atol=1e-3, rtol=0)

    distil(classroom.save_dir, chats, teacher_path=SMOL, batch_size=2, max_steps=2)
    first = read_metrics(classroom.as_role("Distill-ULD").run_dir)[0]
    assert 0.3 < first["paired"] <= 1 and 0 < first["uld"] <= 2
    assert first["loss"] == pytest.approx((first["ce"] + first["uld"]) / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "name one teacher"),
        ({"teacher_name": "Random", "teacher_4bit": True}, "name one teacher"),
        ({"teacher_name": "Absent"}, "no model named Absent"),
        ({"teacher_name": "Random", "save_as": "Instruct"}, "replace its own teacher"),
    ],
)
def test_mistakes_are_named(classroom, chats, settings, message):
    with pytest.raises(UserError, match=message):
        distil(classroom.save_dir, chats, **settings)


@pytest.mark.parametrize("count", [1, 40, 300])
def test_the_fast_sort_gives_the_values_and_gradient_of_topk(count):
    torch.manual_seed(0)
    logits, weights = (10 * torch.randn(7, 300)).requires_grad_(), torch.randn(7, count)
    found, expected = largest(logits.softmax(-1), count), logits.softmax(-1).topk(count).values
    assert torch.equal(found, expected) and torch.equal(largest(logits.detach().softmax(-1), count), expected)
    assert torch.equal(*(torch.autograd.grad(values, logits, weights)[0] for values in (found, expected)))
