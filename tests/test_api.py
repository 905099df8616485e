"""xihe.load, and the commands as functions."""

import shutil
import signal
import sys
import warnings
from types import SimpleNamespace

import pytest

import pretrain
import xihe
from tests.support import (
    CHATS,
    TINY,
    as_flags,
    assert_same_weights,
    column,
    interrupted,
    run,
    script,
    train,
    train_adapter,
)
from xihe.base import cli
from xihe.base.errors import UserError
from xihe.data.records import as_messages
from xihe.scripts import COMMANDS
from xihe.store.find import find_role


@pytest.fixture
def conversation(tuned, tokenizer):
    return xihe.load(tuned.save_dir, max_seq_len=80, device="cpu").conversation(temperature=0, max_new_tokens=16)


@pytest.mark.parametrize(("question", "answer"), CHATS)
def test_an_overfitted_model_answers_and_stops_unaided(conversation, tokenizer, question, answer):
    assert conversation.chat(question) == answer
    assert conversation.last_reply.tokens[-1] == tokenizer.special["<|im_end|>"]


def test_an_answer_cut_inside_a_character_shows_none_of_it(conversation, tokenizer):
    conversation.decoding.max_new_tokens = len(tokenizer.encode("龘")) + 1
    with pytest.warns(xihe.CutOffWarning):
        assert conversation.chat("写一个难字") == "龘"


@pytest.mark.filterwarnings("ignore::xihe.CutOffWarning")
def test_history_loses_its_oldest_exchanges_but_never_the_system_turn(conversation, tokenizer):
    conversation.system = "Be kind."
    for number in range(8):
        list(conversation.stream(f"question {number}"))
        assert len(conversation.last_reply.prompt) + 16 <= 80
    prompt = tokenizer.decode(conversation.last_reply.prompt)
    assert prompt.startswith("system\nBe kind.\nuser\n")
    assert "question 6" in prompt and "question 0" not in prompt


def test_a_question_that_cannot_fit_is_refused_and_costs_no_history(conversation):
    list(conversation.stream("1+1=?"))
    with pytest.raises(UserError, match="context holds 80"):
        list(conversation.stream("9" * 80))
    assert [turn.content for turn in conversation.history] == ["1+1=?", "2"]


def test_continuation_has_no_template_and_no_history(conversation, tokenizer):
    conversation.model.is_chat = False
    for text in ("one", "从前"):
        list(conversation.stream(text))
    assert tokenizer.decode(conversation.last_reply.prompt, show_control=True) == "<|endoftext|>从前"


@pytest.fixture(scope="module")
def model(tuned):
    return xihe.load(tuned.save_dir, role="Instruct", device="cpu")


def test_chat_stream_and_generate_give_the_learned_answers(model):
    questions, answers = map(list, zip(*CHATS, strict=True))
    with warnings.catch_warnings(action="error"):
        assert [model.chat(question, temperature=0) for question in questions] == answers
        assert model.generate(questions, batch_size=3, temperature=0) == answers
    assert list(model.stream("写一个难字", temperature=0)) == ["龘", "🙂", "好"]
    assert model.generate([]) == []


@pytest.mark.filterwarnings("ignore::xihe.CutOffWarning")
def test_messages_give_what_the_same_conversation_gives(model):
    sampling = {"temperature": 3, "seed": 1, "max_new_tokens": 6}
    conversation = model.conversation(system="Be kind.", **sampling)
    first, second = conversation.chat("Say hello."), conversation.chat("Why?")
    turns = [("system", "Be kind."), ("user", "Say hello."), ("assistant", first), ("user", "Why?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert model.chat(messages, **sampling) == model.chat(messages[1:], system="Be kind.", **sampling) == second
    assert second != model.chat("Why?", **sampling)


def test_each_answer_of_a_batch_stops_at_its_own_end_of_the_context(tuned):
    base, prompts = xihe.load(tuned.save_dir, "Base", max_seq_len=12, device="cpu"), ["水", "水 the cat runs and"]
    together = base.generate(prompts, seed=0)
    assert together == [base.chat(prompt, seed=0) for prompt in prompts]
    assert len(together[0]) > len(together[1]) > 0


def test_an_answer_that_is_cut_off_is_not_passed_off_as_complete(model):
    with pytest.warns(xihe.CutOffWarning, match="1 of 2"):
        assert model.generate(["1+1=?", "Count to three."], temperature=0, max_new_tokens=2)[0] == "2"


def test_a_role_an_adapter_and_a_transformers_folder_load_by_any_of_their_names(tuned, exported, chats, tmp_path):
    folder = shutil.copytree(tuned.save_dir, tmp_path / "out")
    adapter = train_adapter(folder, chats, "lora", max_steps=1, adapter_name="Mine")
    ways = [{"role": "LoRA-Mine"}, {"role": adapter.label}, {"peft_method": "lora"}]
    for way in [*ways, {"adapter_path": adapter.weights_path}]:
        loaded = xihe.load(folder, **way)
        assert loaded.name == adapter.label and "layers.0.mlp.up_proj.B" in loaded.module.state_dict()
    assert xihe.load(str(folder), f"{tuned.name}-Base").name == f"{tuned.name}-Base"
    assert type(xihe.load(folder, model_name=tuned.name).module) is xihe.model.XiheForCausalLM
    assert xihe.load(model_path=exported).generate(["1+1=?", "你是谁？"], temperature=0) == ["2", "我是羲和。"]
    with pytest.raises(UserError, match="is an adapter, but a role is needed"):
        xihe.full_sft(chats, save_dir=folder, init_from="LoRA-Mine")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.chat("a", temprature=0), "no option temprature"),
        (lambda model: model.stream("a", top_p=2), "--top_p must be at most 1"),
        (lambda model: model.stream("9" * 200), "context holds 96"),
        (lambda model: model.generate(["a", "9" * 200], batch_size=1), "context holds 96"),
        (lambda model: model.generate("one prompt"), "a list of prompts"),
        (lambda model: model.chat(["Hello", "Hi"]), "must be a list of objects"),
        (lambda model: model.chat(as_messages("Hello", "Hi")), "the last message must be the user's"),
        (lambda _: xihe.load("nowhere"), "no model in nowhere"),
        (lambda _: xihe.pretrain(), "--data_path is required"),
        (lambda _: xihe.pretrain("x", help=True), "no option help"),
        (lambda _: xihe.pretrain("x", epochs=1.5), "invalid int value"),
        (lambda _: xihe.pretrain("x", restart="no"), "restart takes True or False"),
        (lambda _: xihe.pretrain("x", data_weights=[1, 2]), "data_weights takes a value as typed"),
        (lambda _: xihe.lora_sft("x", lora_name="A", adapter_name="B"), "another name for --adapter_name"),
    ],
)
def test_a_mistake_raises_and_names_its_cause(model, call, message):
    with pytest.raises(xihe.UserError, match=message):
        call(model)


def test_a_command_called_as_a_function_does_what_its_script_does(tmp_path, documents):
    flags = TINY | {"model_name": "Tiny", "max_steps": 3, "val_ratio": 0.2, "learning_rate": 1e-2, "device": "cpu"}
    result = xihe.pretrain(documents, save_dir=str(tmp_path / "a"), use_moe=False, epochs=None, **flags)
    run(script("pretrain.py", documents, *as_flags(flags | {"save_dir": tmp_path / "b"})))
    assert_same_weights(result.target, find_role(tmp_path / "b", None, None))
    assert (result.steps, result.path.name) == (3, "Tiny-Base.pth")
    assert result.metrics["val_loss"] == column(result.target, "val_loss")[-1]
    assert xihe.eval_model(documents, save_dir=tmp_path / "a")["rows"] == xihe.check_data(documents)["rows"] == 24
    assert all(getattr(xihe, name).__doc__ for name in COMMANDS)


def test_only_the_command_line_exits_and_tunes_the_allocator(tmp_path, documents, monkeypatch):
    tunings = []
    monkeypatch.setattr("ctypes.CDLL", lambda *_: SimpleNamespace(mallopt=lambda *given: tunings.append(given)))
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", ""))
    with interrupted(2, number=signal.SIGTERM):
        train(tmp_path, documents)
    assert not tunings

    def main(_):
        raise xihe.Interrupted("Saved.", signal.SIGTERM)

    monkeypatch.setattr("sys.argv", ["pretrain.py", documents, "--device", "cpu"])
    monkeypatch.setattr(cli, "_use_utf8", lambda: None)
    main.__module__ = "pretrain"
    with pytest.raises(SystemExit, match="143"):
        cli.run(main, pretrain.Options)
    assert tunings


def test_an_unguarded_script_beside_an_unrelated_model_py_runs_once(tmp_path):
    (tmp_path / "notes.txt").write_text("The river runs east, and the moon goes round the earth.")
    for name in ("model", "dataset", "pretrain"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong file')")
    program = """import sys, xihe
assert "torch" not in sys.modules
open("runs", "a").write("x")
print(xihe.prepare_text("notes.txt").name, xihe.model.XiheConfig.__module__, xihe.pretrain.__name__)"""
    (tmp_path / "mine.py").write_text(program)
    assert run([sys.executable, "mine.py"], cwd=tmp_path).stdout.endswith("pretrain_custom.jsonl xihe.model pretrain\n")
    assert (tmp_path / "runs").read_text() == "x"


def test_one_stage_follows_another_under_torchrun(tmp_path, tuned, chats):
    shutil.copytree(tuned.save_dir, tmp_path / "out")
    (tmp_path / "mine.py").write_text(f"""import xihe
xihe.full_sft({chats!r}, save_as="First", max_steps=2, device="cpu")
xihe.lora_sft({chats!r}, init_from="First", max_steps=2, device="cpu")""")
    run(script(tmp_path / "mine.py", ranks=2), cwd=tmp_path)
    assert xihe.load(tmp_path / "out", "LoRA-Default").is_chat


def test_answers_follow_a_change_to_the_module(tuned):
    model, (question, answer) = xihe.load(tuned.save_dir), CHATS[0]
    assert model.chat(question, temperature=0) == answer
    model.module.layers[0].mlp.down_proj.weight.data.mul_(-50)  # of which torch keeps no record
    with warnings.catch_warnings(action="ignore"):
        assert model.chat(question, temperature=0, max_new_tokens=8) != answer
