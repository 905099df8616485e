"""import_model.py against transformers and peft: what it keeps, what it refuses, and the way back out."""

import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import xihe
from tests.families import FAMILIES, import_family, load_theirs, their_tokenizer, write_checkpoint
from tests.support import MOE, SMOL, random_model, save_model, train_adapter, weights_of
from xihe.base.errors import UserError
from xihe.base.files import read_json
from xihe.convert.importing import read_model
from xihe.convert.source import Source
from xihe.data.batch import Batch
from xihe.store.find import find_role, find_saved
from xihe.training.objective import next_token_loss

IDS = torch.randint(256, (1, 150), generator=torch.Generator().manual_seed(0))


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_those_of_transformers(tmp_path, family):
    ours, theirs = import_family(family, tmp_path, shard="100KB").load().train(), load_theirs(tmp_path / "Source")
    assert len(list((tmp_path / "Source").glob("*.safetensors"))) > 1
    logits = theirs(IDS).logits
    torch.testing.assert_close(ours(IDS).logits, logits, atol=2e-5, rtol=1e-4)

    F.cross_entropy(logits[0, :-1], IDS[0, 1:]).backward()
    loss = next_token_loss(ours, Batch.pack([(IDS[0].numpy(), torch.ones(150, dtype=torch.bool).numpy())]))
    (loss.total / loss.num_targets).backward()
    wanted = {name.removeprefix("model."): weight.grad for name, weight in theirs.named_parameters()}
    torch.testing.assert_close({n: w.grad for n, w in ours.named_parameters()}, wanted, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_changes_nothing(tmp_path, family):
    role, source = import_family(family, tmp_path, dtype=torch.bfloat16), tmp_path / "Source"
    assert {tensor.dtype for tensor in weights_of(role).values()} == {torch.bfloat16}
    folder = xihe.convert_model(save_dir=role.save_dir)
    torch.testing.assert_close(*(load_file(one / "model.safetensors") for one in (folder, source)), atol=0, rtol=0)

    before, after = (transformers.AutoConfig.from_pretrained(one).to_dict() for one in (source, folder))
    may_differ = {"_name_or_path", "bos_token_id", "eos_token_id", "transformers_version"}
    assert {key: after[key] for key in before.keys() - may_differ} == {k: before[k] for k in before.keys() - may_differ}
    original, exported = their_tokenizer(family), transformers.AutoTokenizer.from_pretrained(folder)
    assert (exported.chat_template, exported.eos_token) == (original.chat_template, original.eos_token)
    assert exported.encode("It's 龘  12\n") == original.encode("It's 龘  12\n")
    stops = read_json(folder / "generation_config.json")["eos_token_id"]
    assert set(stops) >= set(read_json(source / "generation_config.json")["eos_token_id"])
    card = (folder / "README.md").read_text()
    assert 'license: "mit"' in card and role.facts().source["revision"] in card and str(tmp_path) not in card


def test_the_real_smollm2_comes_with_its_revision_licence_and_own_split(tmp_path):
    xihe.import_model(model_path=SMOL, save_dir=tmp_path)
    source = find_role(tmp_path, None, None).facts().source
    assert (source["name"], source["license"], len(source["revision"])) == (SMOL, "apache-2.0", 40)
    model = xihe.load(tmp_path, device="cpu")
    assert "Paris" in model.chat("What is the capital of France?", temperature=0)
    assert [model.tokenizer.decode([token]) for token in model.tokenizer.encode("\n\n12")] == ["\n\n", "1", "2"]


@pytest.mark.parametrize("shape", [{}, MOE | {"num_shared_experts": 2}, MOE | {"num_shared_experts": 0}])
@pytest.mark.parametrize("chat", [True, False])
def test_xihes_own_export_comes_back_as_it_was(tmp_path, tokenizer, shape, chat):
    saved = save_model(random_model(vocab_size=6400, **shape), tmp_path, chat)
    xihe.import_model(model_path=xihe.convert_model(save_dir=tmp_path), save_dir=tmp_path / "back")
    back = find_role(tmp_path / "back", None, None)
    torch.testing.assert_close(weights_of(back), weights_of(saved), atol=0, rtol=0)
    assert (back.config(), back.facts().chat, back.facts().max_seq_len) == (saved.config(), chat, 128)
    assert back.tokenizer().fingerprint == tokenizer.fingerprint and not back.is_pretrained()


def test_a_config_in_the_older_spelling_gives_the_same_model(tmp_path):
    newer = import_family("llama3", tmp_path)
    config = read_json(path := tmp_path / "Source" / "config.json")
    rope = config.pop("rope_parameters")
    path.write_text(json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}))
    xihe.import_model(model_path=path.parent, save_dir=tmp_path / "older")
    assert find_role(tmp_path / "older", None, None).config() == newer.config()


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}


def test_a_model_with_yarn_keeps_it(tmp_path):
    edit_json(write_checkpoint("qwen3", tmp_path / "Source") / "config.json", rope_parameters=YARN)
    xihe.import_model(model_path=tmp_path / "Source", save_dir=tmp_path / "out")  # which compares with transformers
    assert find_role(tmp_path / "out", None, None).config().yarn | {"rope_theta": 1e4} == YARN


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 0}, "sliding window"),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "type is linear"),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.0}}, "its own attention_factor"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8}}, "its own beta_fast"),
        ("qwen3", {"attention_bias": True}, "attention_bias = True"),
        ("smollm2", {"auto_map": {"AutoConfig": "mine.Config"}}, "remote code"),
        ("smollm2", {"model_type": "gemma2"}, "model_type is gemma2"),
        ("smollm2", {"architectures": ["LlamaForSequenceClassification"]}, "not a LlamaForCausalLM"),
        ("smollm2", {"hidden_act": "gelu"}, "hidden_act = gelu"),
        ("smollm2", {"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ("smollm2", {"num_hidden_layers": 3}, "do not fit its config"),
        ("tinyllama", {"tie_word_embeddings": True}, "stores another head"),
    ],
)
def test_what_cannot_be_expressed_is_refused_with_the_reason(tmp_path, family, changes, reason):
    edit_json(write_checkpoint(family, tmp_path / "Source") / "config.json", **changes)
    with pytest.raises(UserError, match=reason):
        xihe.import_model(model_path=tmp_path / "Source", save_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("place", "wrong", "complaint"),
    [
        ("xihe.model.rotate", lambda x, *_: x, "logits differ"),
        (
            "xihe.data.template._to_json",
            lambda value, **_: json.dumps(value, ensure_ascii=False, indent=1),
            "other tokens for tools",
        ),
        ("xihe.data.tokenizer.Tokenizer.encode", lambda *_: [1], "other token ids"),
    ],
)
def test_an_import_that_disagrees_with_transformers_is_not_kept(tmp_path, monkeypatch, place, wrong, complaint):
    monkeypatch.setattr(place, wrong)
    with pytest.raises(UserError, match=complaint):
        import_family("qwen2", tmp_path)
    assert not (tmp_path / "out").exists()


def test_rounding_in_a_model_with_huge_biases_is_not_taken_for_a_fault_but_a_fault_still_is(tmp_path, monkeypatch):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    shape = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope}
    tensors = load_file(path := write_checkpoint("qwen2", tmp_path / "Source", **shape) / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            tensor.view(-1, 2, 64)[..., 56:] *= 600
    save_file(tensors, path, {"format": "pt"})
    assert read_model(Source.find(str(path.parent))).logit_difference > 1e-3
    frequencies = xihe.model.rope_frequencies
    monkeypatch.setattr("xihe.model.rope_frequencies", lambda *given: frequencies(*given) * 1.001)
    with pytest.raises(UserError, match="logits differ"):
        read_model(Source.find(str(path.parent)))


def test_a_lost_shard_or_a_wrong_path_is_named(tmp_path):
    folder = write_checkpoint("qwen2", tmp_path / "Source", shard="100KB")
    (shard := min(folder.glob("model-*"))).unlink()
    for path, complaint in [(folder, shard.name), (folder / "config.json", "is a file"), (tmp_path, "no config.json")]:
        with pytest.raises(UserError, match=complaint):
            xihe.import_model(model_path=path, save_dir=tmp_path / "out")


def test_a_second_import_moves_nothing_unless_the_weights_differ(tmp_path):
    role = import_family("llama3", tmp_path)
    xihe.import_model(model_path=tmp_path / "Source", save_dir=role.save_dir)
    assert not (role.save_dir / "replaced").exists()
    tensors = load_file(path := tmp_path / "Source" / "model.safetensors")
    save_file({name: 0.5 * tensor for name, tensor in tensors.items()}, path, {"format": "pt"})
    xihe.import_model(model_path=tmp_path / "Source", save_dir=role.save_dir)
    assert [kept.name for kept in role.save_dir.glob("replaced/*/*.pth")] == ["Source-Imported.pth"]


def write_peft(tmp_path, config):
    model = peft.get_peft_model(load_theirs(write_checkpoint("qwen2", tmp_path / "Source")), config)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(tmp_path / "Adapter")
    return model.eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "use_rslora": True},
    ],
)
def test_a_peft_lora_brings_its_base_and_computes_as_in_peft(tmp_path, settings):
    theirs = write_peft(tmp_path, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    xihe.import_model(model_path=tmp_path / "Adapter", save_dir=tmp_path / "out")
    ours = find_saved(tmp_path / "out", "Source", "LoRA-Imported").load()
    torch.testing.assert_close(ours(IDS).logits, theirs(IDS).logits, atol=2e-5, rtol=1e-4)

    shutil.move(tmp_path / "Source", tmp_path / "Moved")
    with pytest.raises(UserError, match="--model_path BASE --adapter_path"):
        xihe.import_model(model_path=tmp_path / "Adapter", save_dir=tmp_path / "other")
    xihe.import_model(model_path=tmp_path / "Moved", adapter_path=tmp_path / "Adapter", save_dir=tmp_path / "other")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "use_dora"),
        (peft.LoraConfig(target_modules=["q_proj"], bias="all"), "not a projection's LoRA"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "only LoRA"),
    ],
)
def test_another_kind_of_peft_adapter_is_refused(tmp_path, config, reason):
    write_peft(tmp_path, config)
    with pytest.raises(UserError, match=reason):
        xihe.import_model(model_path=tmp_path / "Adapter", save_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_adapter_that_was_trained_under_another_template_is_refused(tmp_path):
    write_peft(tmp_path, peft.LoraConfig(target_modules=["q_proj"]))
    their_tokenizer("qwen2").save_pretrained(tmp_path / "Adapter")  # as trl leaves it
    xihe.import_model(model_path=tmp_path / "Adapter", save_dir=tmp_path / "out")
    their_tokenizer("qwen3").save_pretrained(tmp_path / "Adapter")
    with pytest.raises(UserError, match="has a chat template that its base would not be given"):
        xihe.import_model(model_path=tmp_path / "Adapter", save_dir=tmp_path / "out")


@pytest.mark.parametrize("shape", [{}, MOE, MOE | {"num_shared_experts": 0}])
def test_an_unmerged_export_comes_back_as_the_same_adapter(tmp_path, chats, shape):
    save_model(random_model(vocab_size=6400, **shape), tmp_path)
    adapter = train_adapter(tmp_path, chats, "lora", max_steps=2, learning_rate=2e-2)
    folder = xihe.convert_model(save_dir=tmp_path, peft_method="lora", merge=False)
    xihe.import_model(model_path=folder / "adapter", save_dir=tmp_path / "back")
    back = find_saved(tmp_path / "back", None, "LoRA-Imported")
    torch.testing.assert_close(back.load()(IDS).logits, adapter.load()(IDS).logits, atol=0, rtol=0)
