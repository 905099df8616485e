"""What pretrain.py chooses, on a made-up machine that does a set number of operations a second."""

import re
import shlex
from types import SimpleNamespace

import pytest
import torch

import pretrain
import xihe
from tests.support import assert_same_weights, document_rows, interrupted, record, train, write_rows
from xihe.base import clock
from xihe.base.errors import UserError
from xihe.base.flags import parse
from xihe.dataset import load_data
from xihe.model import XiheConfig
from xihe.store.checkpoint import model_names
from xihe.training import choices, loop
from xihe.training.choices import Choices
from xihe.training.shapes import count_parameters, training_flops


@pytest.fixture
def machine(monkeypatch):
    """A real update takes a second on its clock. A trial of a shape only says how long it would take."""
    made, train_step = SimpleNamespace(now=0.0, flops=1e11, most_tokens=1e9), loop.train_step

    def timed_step(*arguments):
        made.now += 1
        return train_step(*arguments)

    def trial(model, source, *_):
        tokens = source.summary["train"]["tokens"] / source.plan.steps_per_epoch
        if tokens > made.most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return tokens * training_flops(model.config, 512) / made.flops

    monkeypatch.setattr(clock, "command_seconds", lambda: made.now)
    monkeypatch.setattr(loop, "train_step", timed_step)
    monkeypatch.setattr(choices, "time_update", trial)
    return made


@pytest.fixture
def choose(machine, documents, tokenizer, tmp_path, monkeypatch):
    """For a corpus of so many samples of 512 tokens, without training."""

    def choose(samples, **flags):
        data = load_data([documents], tokenizer, 512).select(torch.zeros(samples, dtype=torch.long).numpy())
        data.samples["length"] = 512
        options = pretrain.Options(data_path=[], save_dir=tmp_path, device="cpu", **flags)
        return Choices(options, options.shapes(6400), data)

    monkeypatch.setattr(choices, "XiheForCausalLM", lambda config: SimpleNamespace(config=config))
    return choose


def test_without_a_time_or_a_size_the_shape_and_batch_are_the_usual_ones(choose):
    made = choose(1000)
    assert made.config == XiheConfig() and made.target.label == "Xihe-26M-Base"
    options = made.options
    assert (options.batch_size, options.accumulation_steps, options.learning_rate) == (8, 1, 1e-3)
    assert (options.weight_decay, options.embedding_decay) == (0.1, 0)


def test_more_time_or_a_faster_machine_gives_a_larger_model_a_larger_batch_and_a_lower_rate(choose, machine):
    short, long = choose(10**6, minutes=10), choose(10**6, minutes=10_000)
    machine.flops *= 1000
    assert choose(10**6, minutes=10).config == long.config
    assert 10 < count_parameters(long.config) / count_parameters(short.config) < 40
    assert long.options.accumulation_steps > short.options.accumulation_steps == 1
    assert long.options.learning_rate < short.options.learning_rate


@pytest.mark.parametrize(("size", "parameters"), [("100M", 1e8), ("0.5b", 5e8), (" 5000 K", 5e6), ("26000000", 26e6)])
@pytest.mark.parametrize("use_moe", [False, True])
def test_a_size_is_met(choose, size, parameters, use_moe):
    assert count_parameters(choose(1000, size=size, use_moe=use_moe).config) == pytest.approx(parameters, rel=0.2)


@pytest.mark.parametrize("size", ["", "big", "100", "-5M", "1e99", "100MB", "20B"])
def test_a_size_that_makes_no_sense_is_refused(size):
    with pytest.raises(UserError, match="--size must be from 100K to 10B"):
        pretrain.Options(data_path=[], size=size)


def test_a_size_gets_the_tokens_that_suit_it_and_too_little_data_is_named(choose, capsys):
    made = choose(10**6, size="26M")
    assert made.config == XiheConfig()
    options = made.options
    assert options.max_steps * options.batch_size * options.accumulation_steps * 512 == pytest.approx(1.7e8, rel=0.1)
    assert "too little" not in capsys.readouterr().err
    options = choose(1000, size="26M").options
    assert (options.epochs, options.max_steps) == (16, None) and options.embedding_decay > 1
    assert "The data is too little for this size. 42,000,000 tokens would do, 82 times" in capsys.readouterr().err


@pytest.mark.parametrize("dial", [{"minutes": 60}, {"size": "20M"}, {"minutes": 60, "size": "20M"}])
@pytest.mark.parametrize(
    "given",
    [
        {"hidden_size": 320, "batch_size": 3, "learning_rate": 7e-4, "weight_decay": 0.0, "epochs": 40},
        {"num_hidden_layers": 2, "accumulation_steps": 5, "tie_word_embeddings": True, "max_steps": 9},
    ],
)
def test_flags_that_are_given_win(choose, dial, given):
    made = choose(1000, **dial, **given)
    assert given.items() <= vars(made.options).items() and not given.keys() & made.chosen.keys()
    assert not {"epochs", "max_steps"} & made.chosen.keys()


def test_a_batch_that_does_not_fit_on_the_card_is_split(choose, machine):
    roomy = choose(10**6, size="26M").options
    machine.most_tokens = 1500
    tight = choose(10**6, size="26M").options
    assert (roomy.batch_size, tight.batch_size) == (8, 2)
    assert tight.accumulation_steps == pytest.approx(4 * roomy.accumulation_steps, rel=0.1)
    with pytest.raises(UserError, match="out of memory"):
        choose(10**6, size="26M", batch_size=8)


@pytest.mark.parametrize(("samples", "epochs", "shrinking"), [(800, 2, 0.005), (800, 10, 0.009), (8, 100, 0.03)])
def test_data_that_repeats_gets_more_decay(choose, samples, epochs, shrinking):
    options = choose(samples, epochs=epochs).options
    assert options.weight_decay == options.embedding_decay == pytest.approx(shrinking / options.learning_rate)


@pytest.fixture
def texts(tmp_path):
    return write_rows(tmp_path / "texts.jsonl", document_rows(300, longest=60))


@pytest.mark.parametrize("dial", [{"minutes": 0.2}, {"size": "0.5M", "max_steps": 10}])
def test_the_printed_flags_give_the_same_weights_and_so_does_a_resumed_run_on_a_faster_machine(
    machine, texts, tmp_path, capsys, dial
):
    first = xihe.pretrain(texts, save_dir=tmp_path / "a", device="cpu", **dial).target
    flags = " ".join(re.findall(r"Chose (--.*?),", capsys.readouterr().err))
    flags += " --max_steps 10" * ("max_steps" in dial)
    options = parse(pretrain.Options, [texts, f"--save_dir={tmp_path / 'b'}", "--device=cpu", *shlex.split(flags)])
    assert_same_weights(first, pretrain.main(options).target)

    machine.now = 0
    with interrupted(4):
        xihe.pretrain(texts, save_dir=tmp_path / "c", device="cpu", **dial)
    machine.now, machine.flops = 0, 1e14
    resumed = xihe.pretrain(texts, save_dir=tmp_path / "c", device="cpu", **dial).target
    assert record(resumed)["resumed_at"] == [4]
    assert_same_weights(first, resumed)


def test_of_two_interrupted_runs_the_later_one_resumes(machine, tmp_path):
    texts = write_rows(tmp_path / "texts.jsonl", document_rows(400, longest=400))
    flags = {"save_dir": tmp_path, "device": "cpu", "minutes": 0.2, "epochs": 1000, "batch_size": 1, "restart": True}
    for machine.flops, step in ((1e9, 2), (1e12, 3)):
        machine.now = 0
        with interrupted(step):
            xihe.pretrain(texts, **flags)
    assert len(model_names(tmp_path)) == 2
    assert record(xihe.pretrain(texts, **flags | {"restart": False}).target)["resumed_at"] == [3]


def test_a_flag_that_was_given_may_not_be_left_out_on_resuming(tmp_path, documents):
    with interrupted(2):
        train(tmp_path, documents, learning_rate=5e-4)
    with pytest.raises(UserError, match=r"--learning_rate: was 0\.0005, is now 0\.002"):
        train(tmp_path, documents)
