import json
import shutil
from pathlib import Path

import pytest
import torch

import full_sft
from tests.store.mishaps import files_in
from tests.support import MOE, train, weights_of
from train_tokenizer import train_bpe
from xihe.base.errors import UserError
from xihe.base.files import atomic_write
from xihe.convert.tokenizer import write_tokenizer
from xihe.store.artifact import Description
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_role
from xihe.training import loop


@pytest.fixture
def copy(tuned, tmp_path):
    return Checkpoint(shutil.copytree(tuned.save_dir, tmp_path / "out"), tuned.name, "Instruct")


def test_choices_are_listed_when_a_model_or_role_is_unclear(tmp_path, documents, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"Run pretrain\.py or import_model\.py first"):
        find_role(tmp_path, None, None)
    dense = train(tmp_path, documents, max_steps=1)
    assert find_role(tmp_path, None, None) == dense
    train(tmp_path, documents, max_steps=1, model_name="Tiny-MoE", **MOE)
    with pytest.raises(UserError, match=r"--model_name: Tiny, Tiny-MoE$"):
        find_role(tmp_path, None, "Base")
    with pytest.raises(UserError, match=r"Choose among: Base$"):
        find_role(tmp_path, "Tiny", "MoE-Base")


@pytest.mark.parametrize("role", ["../x", "Base-best", "", "MoE-Base"])
def test_a_role_that_would_write_over_something_else_is_refused(tmp_path, documents, role):
    train(tmp_path, documents, max_steps=1, model_name="Tiny-MoE")
    before = files_in(tmp_path)
    with pytest.raises(UserError, match=r"cannot name|reserved"):
        train(tmp_path, documents, save_as=role)
    assert files_in(tmp_path) == before


def test_training_a_finished_role_again_keeps_the_earlier_result(tmp_path, documents, capsys):
    first = train(tmp_path, documents, max_steps=2, val_ratio=0.1)
    before = files_in(tmp_path)
    train(tmp_path, documents, max_steps=3)
    (earlier,) = (tmp_path / "replaced").iterdir()
    assert f"Moved the earlier Tiny-Base to {earlier}" in capsys.readouterr().err
    assert files_in(earlier) == before
    assert not first.best_path.exists()


@pytest.mark.parametrize("change", ["shape", "tokenizer"])
def test_a_new_shape_or_tokenizer_under_an_old_name_strands_no_weights(copy, documents, tmp_path, tokenizer, change):
    before = files_in(copy.save_dir)
    (tmp_path / "tokenizer.json").write_text(tokenizer.definition.replace("reserved_0", "mine"), encoding="utf-8")
    settings = {"num_attention_heads": 2} if change == "shape" else {"tokenizer_path": tmp_path}
    new = train(copy.save_dir, documents, max_steps=1, model_name=copy.name, **settings)
    (earlier,) = (copy.save_dir / "replaced").iterdir()
    assert files_in(earlier) == before
    assert new.roles() == ["Base"]
    assert new.load().config.num_attention_heads == settings.get("num_attention_heads", 4)


def test_a_model_keeps_its_own_tokenizer(tmp_path, documents, chats):
    write_tokenizer(train_bpe(["some other words"], 280), tmp_path / "small")
    base = train(tmp_path, documents, max_steps=1, tokenizer_path=tmp_path / "small")
    shutil.rmtree(tmp_path / "small")
    full_sft.main(full_sft.Options(save_dir=tmp_path, data_path=[chats]))
    assert len(weights_of(base.as_role("Instruct"))["embed_tokens.weight"]) == base.tokenizer().vocab_size == 280
    write_tokenizer(train_bpe(["yet more unlike text"], 280), tmp_path / "other")
    with pytest.raises(UserError, match="keeps the tokenizer"):
        full_sft.main(full_sft.Options(save_dir=tmp_path, data_path=[chats], tokenizer_path=tmp_path / "other"))


def test_two_runs_cannot_write_one_role_and_a_running_role_is_not_moved_away(copy, documents):
    before = files_in(copy.save_dir)
    with copy.claim(Description(copy.config(), copy.tokenizer(), copy.facts())):
        for settings in ({"save_as": "Instruct"}, {"hidden_size": 16}):
            with pytest.raises(UserError, match="another run is writing"):
                train(copy.save_dir, documents, model_name=copy.name, **settings)
    assert files_in(copy.save_dir) == before


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_second_shape_is_refused_while_a_run_under_that_name_is_alive(tmp_path, documents, monkeypatch, has_saved):
    train_step = loop.train_step

    def meanwhile(model, update, *rest):
        if update.step == 2:
            monkeypatch.undo()
            with pytest.raises(UserError, match=r"another run is writing .*Tiny-Base\.pth"):
                train(tmp_path, documents, save_as="Narrow", hidden_size=16, max_steps=1)
            train(tmp_path, documents, save_as="Twin", max_steps=1)
        return train_step(model, update, *rest)

    monkeypatch.setattr(loop, "train_step", meanwhile)
    first = train(tmp_path, documents, max_steps=3, save_interval=1 if has_saved else 100)
    assert first.roles() == ["Base", "Twin"] and not (tmp_path / "replaced").exists()
    assert train(tmp_path, documents, save_as="Narrow", hidden_size=16, max_steps=1).roles() == ["Narrow"]


def test_a_model_in_a_nearby_folder_is_pointed_to(tmp_path, documents, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(Path("out/quickstart"), documents, max_steps=1)
    for typed in ("out", "elsewhere"):
        with pytest.raises(UserError, match=rf"^there is no model in {typed} itself. Use --save_dir \S*quickstart\S?$"):
            find_role(Path(typed), None, None)


def test_loading_is_strict_and_names_the_file(copy):
    weights = weights_of(copy)
    del weights["norm.weight"]
    torch.save(weights, copy.weights_path)
    with pytest.raises(UserError, match=r"Instruct\.pth does not fit .*norm\.weight"):
        copy.load()
    copy.weights_path.write_bytes(copy.weights_path.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"Instruct\.pth is damaged"):
        copy.load()
    copy.config_path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer Xihe"):
        copy.load()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "f") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
