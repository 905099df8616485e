"""Adapters through convert_model.py."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import convert_model
import full_sft
from tests.support import MOE, random_model, save_model, train_adapter
from xihe.base.errors import UserError
from xihe.convert.peft_lora import UnmergedLoRA
from xihe.hf.models import load_for_inference

IDS = torch.arange(20)[None] * 13 + 300
dense_and_moe = pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])


def trained(folder, chats, method, kind, **settings):
    base = save_model(random_model(vocab_size=6400, **kind), folder)
    settings |= {"lora_rank": 4, "lora_alpha": 12.0} if "lora" in method else {}
    return base, train_adapter(folder, chats, method, **{"max_steps": 3, "learning_rate": 2e-2} | settings)


def convert(folder, method, **settings):
    convert_model.main(convert_model.Options(save_dir=folder, peft_method=method, **settings))


def assert_logits_of(adapter, model):
    wanted = adapter.load()(IDS).logits
    torch.testing.assert_close(model(IDS).logits, wanted, atol=3e-4, rtol=0)
    assert (adapter.base.load()(IDS).logits - wanted).abs().max() > 0.05


@dense_and_moe
@pytest.mark.parametrize("method", ["lora", "qlora", "ia3"])
def test_the_merged_role_and_export_give_the_adapters_logits(tmp_path, chats, method, kind):
    base, adapter = trained(tmp_path, chats, method, kind, max_steps=30 if method == "qlora" else 3)
    convert(tmp_path, method, save_as="Merged", output_path=tmp_path / "hf")
    assert_logits_of(adapter, base.as_role("Merged").load())
    assert_logits_of(adapter, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"))


def test_a_merged_role_starts_a_later_stage_and_refuses_a_second_merge(tmp_path, chats):
    base, _ = trained(tmp_path, chats, "lora", {})
    convert(tmp_path, "lora", save_as="Merged")
    with pytest.raises(UserError, match="cannot be used on Random-Merged"):
        convert(tmp_path, "lora", role="Merged", save_as="Twice")
    full_sft.main(full_sft.Options(save_dir=tmp_path, data_path=[chats], init_from="Merged", save_as="Later"))
    assert base.roles() == ["Instruct", "Later", "Merged"]


def test_merging_onto_the_base_keeps_the_base_and_cannot_be_repeated(tmp_path, chats):
    base, _ = trained(tmp_path, chats, "lora", {})
    before = base.weights_path.read_bytes()
    convert(tmp_path, "lora", save_as="Instruct")
    assert [path.read_bytes() for path in tmp_path.glob("replaced/*/*.pth")] == [before]
    with pytest.raises(UserError, match="no longer holds"):
        convert(tmp_path, "lora", save_as="Instruct")


@pytest.mark.parametrize(
    ("method", "kind"),
    [("lora", {}), ("lora", MOE), ("qlora", MOE | {"num_shared_experts": 0})],
    ids=["dense", "moe", "no shared expert"],
)
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_an_unmerged_lora_loads_in_peft(tmp_path, chats, method, kind):
    _, adapter = trained(tmp_path, chats, method, kind)
    convert(tmp_path, method, merge=False, output_path=tmp_path / "hf")
    assert_logits_of(adapter, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "hf" / "adapter"))
    as_on_the_card = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    as_on_the_card.load_adapter(str(tmp_path / "hf" / "adapter"))
    assert_logits_of(adapter, as_on_the_card)
    module = "mlp.experts.3.up_proj" if kind else "self_attn.k_proj"  # the names that vLLM looks for
    tensors = load_file(tmp_path / "hf" / "adapter" / "adapter_model.safetensors")
    assert tensors[f"base_model.model.model.layers.1.{module}.lora_B.weight"].shape == (16, 4)


def test_an_exported_lora_follows_its_base_when_moved_and_refuses_another(tmp_path, chats):
    _, adapter = trained(tmp_path, chats, "lora", {})
    convert(tmp_path, "lora", merge=False, output_path=tmp_path / "hf")
    moved = (tmp_path / "hf").rename(tmp_path / "moved")
    convert(tmp_path, "lora", output_path=tmp_path / "hf")  # other weights, where the base was
    assert_logits_of(adapter, load_for_inference(str(moved / "adapter"), None, torch.device("cpu"))[0].model)
    with pytest.raises(UserError, match="does not hold the weights"):
        load_for_inference(str(tmp_path / "hf"), moved / "adapter", torch.device("cpu"))


def test_a_wrong_unmerged_export_is_caught_and_not_kept(tmp_path, chats, monkeypatch):
    trained(tmp_path, chats, "lora", {})
    right = UnmergedLoRA._tensors
    monkeypatch.setattr(UnmergedLoRA, "_tensors", lambda self: {k: v * 1.1 for k, v in right(self).items()})
    with pytest.raises(UserError, match="logits differ"):
        convert(tmp_path, "lora", merge=False, output_path=tmp_path / "hf")
    assert not (tmp_path / "hf").exists()


@pytest.mark.parametrize(
    ("method", "settings", "reason"),
    [
        ("bitfit", {}, "no place for them"),
        ("prompt", {"save_as": "Merged"}, "virtual tokens"),
        ("ptuning", {"merge": False}, "virtual tokens"),
        ("prefix", {}, "virtual tokens"),
        ("ia3", {"merge": False}, "is for LoRA"),
        ("lora", {"merge": False, "shell": "xihe"}, "stock shells"),
        ("lora", {"merge": False, "save_as": "Merged"}, "cannot go with"),
    ],
)
def test_what_the_target_cannot_express_is_refused_with_the_reason(tmp_path, chats, method, settings, reason):
    trained(tmp_path, chats, method, {})
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=reason):
        convert(tmp_path, method, **settings)
    assert set(tmp_path.rglob("*")) == before
