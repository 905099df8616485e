"""A context that cpt.py --yarn has extended, in Xihe and in the engines that it is exported to."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import xihe
from tests.convert.llama_cpp import export, llama_server, needs_llama_cpp
from tests.convert.ollama import needs_ollama, ollama_server
from tests.families import import_family, load_theirs
from tests.support import (
    MOE,
    assert_same_weights,
    document_rows,
    interrupted,
    random_model,
    save_model,
    train_adapter,
    write_rows,
)
from xihe.base.errors import UserError
from xihe.model import XiheForCausalLM
from xihe.store.find import find_role

IDS = torch.randint(3, 256, (400,), generator=torch.Generator().manual_seed(0))
TEXT = " ".join(f"The number {n} follows {n - 1}." for n in range(1, 90))
SHAPES = [{}, {"rope_theta": 1e6}, {"qkv_bias": True}, {"qk_norm": True}, MOE | {"norm_topk_prob": False}]


@pytest.fixture
def settings(tmp_path):
    data = write_rows(tmp_path / "long.jsonl", [{"text": TEXT}, {"text": "Short."}])
    return {"data_path": data, "save_dir": tmp_path / "out", "yarn": True, "max_seq_len": 512, "max_steps": 1}


def extended(settings, **shape):
    shape = {"vocab_size": 6400, "hidden_size": 64, "num_attention_heads": 2, "rope_theta": 1e3} | shape
    save_model(random_model(**shape), settings["save_dir"], chat=False)
    return xihe.cpt(**settings).target


def unscaled(model):
    return XiheForCausalLM.from_state_dict(replace(model.config, rope_scaling=None), model.state_dict())


def test_only_the_extended_role_and_what_descends_from_it_have_yarn(settings, chats):
    role, folder = extended(settings), settings["save_dir"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    base = role.as_role("Base")
    assert (base.config().yarn, base.facts().max_seq_len) == (None, 128) and not (folder / "replaced").exists()
    tuned = xihe.full_sft(chats, save_dir=folder, max_steps=1).target
    adapter = train_adapter(folder, chats, "lora", max_steps=1)
    xihe.convert_model(save_dir=folder, peft_method="lora", save_as="Merged")
    for saved in (role, tuned, adapter, role.as_role("Merged")):
        assert (saved.load().config.yarn, saved.facts().max_seq_len) == (yarn, 512)
    again = xihe.cpt(**settings | {"init_from": "CPT", "save_as": "Longer", "max_seq_len": 640}).target
    assert again.config().yarn == yarn | {"factor": 5.0}


def test_an_extension_resumes_exactly_also_onto_its_own_role(settings):
    whole = extended(settings := settings | {"max_steps": 4})
    with interrupted(2):
        xihe.cpt(**settings, save_as="Base")
    resumed = xihe.cpt(**settings, save_as="Base").target
    assert_same_weights(whole, resumed)
    assert resumed.config() == whole.config()


@pytest.mark.parametrize(("length", "message"), [(128, "128 tokens already"), (4096, "the longest document")])
def test_an_extension_that_could_teach_nothing_is_refused(settings, length, message):
    with pytest.raises(UserError, match=message):
        extended(settings | {"max_seq_len": length})


def test_an_extension_whose_updates_miss_the_one_long_document_is_refused(settings, tmp_path):
    path = write_rows(tmp_path / "mixed.jsonl", [*document_rows(300), {"text": TEXT}])
    settings |= {"data_path": path, "val_ratio": 0, "batch_size": 2, "max_steps": 1}
    with pytest.raises(UserError, match="the longest document in this run's 1 updates"):
        extended(settings)
    whole_epoch = extended(settings | {"batch_size": 400})
    assert whole_epoch.facts().max_seq_len == settings["max_seq_len"]


def test_yarn_is_not_added_to_llama_3s_scaling(settings, tmp_path):
    with pytest.raises(UserError, match="Llama 3"):
        xihe.cpt(**settings | {"save_dir": import_family("llama3", tmp_path).save_dir})


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if "qkv_bias" not in shape])  # Qwen2's tokenizer differs
def test_transformers_computes_the_same_and_the_export_comes_back(settings, tmp_path, shape):
    role = extended(settings, **shape)
    model, folder = role.load(), xihe.convert_model(save_dir=role.save_dir, role="CPT", dtype="float32")
    theirs = load_theirs(folder)
    logits = theirs(IDS[None]).logits[0]
    assert theirs.config.max_position_embeddings == 512
    assert (logits - model(IDS).logits).abs().max() < 1e-3 and (logits - unscaled(model)(IDS).logits).abs().max() > 0.1
    xihe.import_model(model_path=folder, save_dir=tmp_path / "back")
    assert find_role(tmp_path / "back", None, None).config() == role.config()


@needs_llama_cpp
@pytest.mark.parametrize("shape", SHAPES)
def test_llama_cpp_computes_the_same(settings, tmp_path, shape):
    role = extended(settings, **shape)
    ours = role.load()(IDS).logits.log_softmax(-1)
    with llama_server(export(role, tmp_path / "gguf")) as server:
        for n in (2, 100, 400):
            assert (server.log_probabilities(IDS[:n].tolist(), 6400) - ours[n - 1]).abs().max() < 1e-3


@needs_ollama
@pytest.mark.parametrize("shape", SHAPES)
def test_ollama_computes_the_same(settings, tmp_path, shape, monkeypatch):
    """Its cache is in half precision, and it gives only the likeliest tokens."""
    monkeypatch.setenv("OLLAMA_FLASH_ATTENTION", "0")  # whose rounding is ten times the cache's
    role, prompt = extended(settings, **shape), TEXT[:900]
    model, ids = role.load(), torch.tensor(role.tokenizer().text_prompt(prompt))
    with ollama_server(export(role, tmp_path / "gguf")) as server:
        options = {"temperature": 0, "num_thread": 1, "num_predict": 1}
        flags = {"stream": False, "logprobs": True, "top_logprobs": 20, "options": options}
        reply = server.post("/api/generate", model="xihe", prompt=prompt, **flags)
    assert reply["prompt_eval_count"] == len(ids) > 256
    theirs = torch.tensor([entry["logprob"] for entry in reply["logprobs"][0]["top_logprobs"]])
    ours, without = (one(ids).logits[-1].log_softmax(-1).topk(20).values for one in (model, unscaled(model)))
    assert (theirs - ours).abs().max() < 0.02 and (theirs - without).abs().max() > 0.1


def test_the_loss_by_position_is_of_the_samples_that_reach_the_last_stretch(settings, capsys):
    role = extended(settings)
    flags = {"save_dir": role.save_dir, "role": "CPT", "max_seq_len": 500, "by_position": True}
    text = write_rows(role.save_dir / "t.jsonl", [{"text": TEXT[:1200]}, {"text": TEXT[:500]}])
    (scores,) = xihe.eval_model(data_path=text, **flags)["results"]
    tokenizer = role.tokenizer()
    ids = torch.tensor([*tokenizer.text_prompt(TEXT[:1200]), tokenizer.end_of_text])
    losses = F.cross_entropy(role.load()(ids[:-1]).logits, ids[1:], reduction="none").detach().numpy()
    expected = {"1-128": losses[:128].mean(), "129-256": losses[128:256].mean()}
    assert scores["loss_by_position"] == pytest.approx(expected | {f"257-{len(losses)}": losses[256:].mean()}, abs=1e-4)
    printed = capsys.readouterr()
    assert f"{expected['129-256']:.4f}" in printed.out.partition("loss at 129-256")[2].splitlines()[0]
    assert "The loss by position is of 1 of 2 samples" in printed.err
