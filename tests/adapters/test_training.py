"""Adapters through the real scripts: training, their files, and using them."""

import json
import shlex
import shutil

import pytest
import torch

import chat
import eval_model
import full_sft
from tests.support import (
    MOE,
    as_flags,
    chat_rows,
    interrupted,
    random_model,
    run,
    save_model,
    script,
    train,
    train_adapter,
    write_rows,
)
from xihe.adapters import METHODS
from xihe.base.errors import UserError
from xihe.base.files import read_json
from xihe.base.flags import parse
from xihe.store.adapter import StoredAdapter
from xihe.store.runs import read_metrics
from xihe.store.weights import load_tensors, save_tensors
from xihe.training import adapter_sft

every_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture
def folder(tuned, tmp_path):
    return shutil.copytree(tuned.save_dir, tmp_path / "out")


def stored_weights(adapter):
    return load_tensors(adapter.weights_path)["weights"]


def loss(capsys, *flags):
    capsys.readouterr()
    eval_model.main(parse(eval_model.Options, [*map(str, flags), "--json", "--device", "cpu"]))
    return json.loads(capsys.readouterr().out)["loss"]


@every_method
def test_default_settings_learn_and_eval_model_sees_the_loss_of_training(folder, tmp_path, capsys, method):
    rows = chat_rows([(f"Is {n} a number?", "Yes, it is.") for n in range(24)])
    data, unseen = write_rows(tmp_path / "a.jsonl", rows[:20]), write_rows(tmp_path / "b.jsonl", rows[20:])
    adapter = train_adapter(folder, data, method, epochs=4, val_path=[unseen], eval_interval=100)
    after = loss(capsys, unseen, "--save_dir", folder, "--peft_method", method)
    assert after == pytest.approx(read_metrics(adapter.run_dir)[-1]["val_loss"], rel=1e-5)
    assert after < 0.95 * loss(capsys, unseen, "--save_dir", folder)


@every_method
@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_frozen_weights_stay_bit_identical_and_the_file_holds_only_the_rest(tmp_path, chats, monkeypatch, method, kind):
    base = save_model(random_model(vocab_size=6400, **kind), tmp_path)
    base_file, fit, seen = base.weights_path.read_bytes(), adapter_sft.fit, {}

    def watched(model, *rest):
        before = {name: weight.clone() for name, weight in model.state_dict().items()}
        result = fit(model, *rest)
        seen.update({name: not torch.equal(weight, before[name]) for name, weight in model.state_dict().items()})
        return result

    monkeypatch.setattr(adapter_sft, "fit", watched)
    adapter = train_adapter(tmp_path, chats, method, optimizer="muon", adapter_name="Mine")
    assert adapter.weights_path == tmp_path / method / f"Random-{METHODS[method].title}-Mine.pth"
    assert stored_weights(adapter).keys() == {name for name, changed in seen.items() if changed}
    assert not any(name.endswith(("_proj.weight", "base.weight", "codes")) for name in stored_weights(adapter))
    assert base.weights_path.read_bytes() == base_file


@every_method
def test_an_interrupted_run_resumes_exactly(folder, chats, method):
    settings = {"epochs": 2} | ({"lora_dropout": 0.2} if "lora" in method else {"dropout": 0.2})
    unbroken = train_adapter(folder, chats, method, **settings, adapter_name="Unbroken")
    with interrupted(3):
        train_adapter(folder, chats, method, **settings)
    resumed = train_adapter(folder, chats, method, **settings)
    assert read_json(resumed.run_dir / "run.json")["resumed_at"] == [3]
    torch.testing.assert_close(stored_weights(resumed), stored_weights(unbroken), atol=0, rtol=0)


def test_an_interrupted_run_is_not_resumed_with_other_settings(folder, chats):
    with interrupted(2):
        train_adapter(folder, chats, "lora")
    with pytest.raises(UserError, match=r"--lora_alpha: was 16\.0, is now 4\.0"):
        train_adapter(folder, chats, "lora", lora_alpha=4.0)


@pytest.mark.parametrize("method", ["qlora", "ptuning"])
def test_two_ranks_train_what_one_does(tmp_path, chats, method):
    save_model(random_model(vocab_size=6400, **MOE), tmp_path)
    alone = train_adapter(tmp_path, chats, method, batch_size=6, learning_rate=1e-3, adapter_name="Alone")
    flags = as_flags({"save_dir": tmp_path, "batch_size": 1, "accumulation_steps": 3, "learning_rate": 1e-3})
    run(script(f"{method}_sft.py", chats, "--device", "cpu", *flags, ranks=2))
    together = StoredAdapter(alone.weights_path.with_stem(alone.label.replace("Alone", "Default")), tmp_path)
    torch.testing.assert_close(stored_weights(together), stored_weights(alone), atol=1e-4, rtol=0)


def test_chat_uses_the_adapter_and_finds_its_base(folder, tmp_path, capsys):
    data = write_rows(tmp_path / "new.jsonl", chat_rows([("Capital of France?", "Hello there!")] * 2))
    train_adapter(folder, data, "lora", max_steps=40, learning_rate=1e-2, adapter_name="Wrong")
    for extra, answer in (({}, "Paris."), ({"peft_method": "lora", "adapter_name": "Wrong"}, "Hello there!")):
        capsys.readouterr()
        chat.main(chat.Options(save_dir=folder, prompt="Capital of France?", temperature=0, **extra))
        assert capsys.readouterr().out == f"{answer}\n"


def advice_of(error):
    return shlex.split(str(error.value).partition("use: ")[2])


def test_the_wrong_base_is_refused_by_name(folder, chats, capsys):
    adapter = train_adapter(folder, chats, "ia3")
    with pytest.raises(UserError, match=r"trained on Xihe-\w+-Instruct, and cannot be used on Xihe-\w+-Base") as error:
        loss(capsys, chats, "--save_dir", folder, "--role", "Base", "--peft_method", "ia3")
    assert loss(capsys, chats, *advice_of(error)) == loss(
        capsys, chats, "--save_dir", folder, "--adapter_path", adapter.weights_path
    )


@pytest.mark.parametrize("new_shape", [False, True])
def test_a_replaced_base_is_pointed_to_and_the_advice_works(tuned, folder, chats, documents, capsys, new_shape):
    train_adapter(folder, chats, "prefix")
    flags = [chats, "--save_dir", folder, "--peft_method", "prefix"]
    before = loss(capsys, *flags)
    for steps in (1, 2):  # twice, so that the newest in replaced/ is not the right one
        if new_shape:
            train(folder, documents, model_name=tuned.name, hidden_size=16 * steps, num_hidden_layers=1, max_steps=1)
        else:
            full_sft.main(full_sft.Options(save_dir=folder, data_path=[chats], max_steps=steps, device="cpu"))
    with pytest.raises(UserError, match=r"no longer holds.\nIts base is .*replaced") as error:
        loss(capsys, *flags)
    assert loss(capsys, chats, *advice_of(error)) == before
    shutil.rmtree(folder / "replaced")
    with pytest.raises(UserError, match="Its base is not in"):
        loss(capsys, *flags)


def test_an_adapter_trained_again_sets_the_earlier_one_aside(folder, chats):
    earlier = train_adapter(folder, chats, "bitfit").weights_path.read_bytes()
    assert train_adapter(folder, chats, "bitfit", max_steps=1).weights_path.read_bytes() != earlier
    (kept,) = folder.glob("replaced/*/bitfit/*.pth")
    assert kept.read_bytes() == earlier
    assert read_json(StoredAdapter(kept, folder).run_dir / "run.json")["step"] == 4


def test_a_role_and_an_adapter_cannot_share_a_name(folder, chats):
    train_adapter(folder, chats, "lora")
    with pytest.raises(UserError, match="reserved"):
        full_sft.main(full_sft.Options(save_dir=folder, data_path=[chats], save_as="LoRA-Default"))
    with pytest.raises(UserError, match="cannot name"):
        train_adapter(folder, chats, "lora", adapter_name="../elsewhere")


def test_mistakes_in_choosing_an_adapter_are_named(tuned, folder, chats):
    for name in "AB":
        adapter = train_adapter(folder, chats, "lora", max_steps=1, adapter_name=name)
    save_tensors(folder / "newer.pth", load_tensors(adapter.weights_path) | {"format_version": 99})
    save_tensors(folder / "empty.pth", load_tensors(adapter.weights_path) | {"weights": {}})
    for flags, message in [
        ({"peft_method": "lora"}, "several lora adapters. Choose with --adapter_name: A, B"),
        ({"peft_method": "lora", "adapter_name": "C"}, "no lora adapter named C"),
        ({"peft_method": "ia3"}, "Train one with ia3_sft.py"),
        ({"adapter_name": "A"}, "needs --peft_method"),
        ({"adapter_path": tuned.weights_path}, "is not a Xihe adapter"),
        ({"adapter_path": folder / "newer.pth"}, "needs a newer Xihe"),
        ({"adapter_path": folder / "empty.pth"}, "is missing"),
    ]:
        with pytest.raises(UserError, match=message):
            chat.Options(save_dir=folder, **flags).find().load()
