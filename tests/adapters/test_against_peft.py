"""With the weights copied across, the hand-written methods compute what peft does."""

import peft
import pytest
import torch
import transformers

from tests.support import MOE, random_adapter, random_model, save_model
from xihe.adapters.projections import PROJECTIONS
from xihe.convert.folder import export
from xihe.store.weights import trained_weights

IDS = torch.arange(24).view(2, 12) * 31 + 200
TASK = {"task_type": "CAUSAL_LM"}
dense_and_moe = pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])


def both(tmp_path, kind, method, config, **settings):
    model = random_model(vocab_size=6400, **kind)
    export(model, save_model(model, tmp_path), tmp_path / "hf", "auto", "float32")
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), config)
    return random_adapter(model, method, **settings), theirs.eval()


def assert_same_logits(ours, theirs):
    wanted = theirs(input_ids=IDS, attention_mask=torch.ones_like(IDS)).logits[:, -12:].flatten(0, 1)
    torch.testing.assert_close(ours(IDS.flatten(), [12, 12]).logits, wanted, atol=2e-4, rtol=0)


@torch.no_grad()
def copy_across(ours, theirs, rename):
    targets = trained_weights(theirs)
    assert len(targets) == len(trained_weights(ours))
    for name, weight in trained_weights(ours).items():
        target = targets[f"base_model.model.model.{rename(name)}"]
        target.copy_(weight.view_as(target))


def test_lora(tmp_path):
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=list(PROJECTIONS), **TASK)
    ours, theirs = both(tmp_path, {}, "lora", config, lora_rank=3, lora_alpha=7.0)
    copy_across(ours, theirs, lambda name: f"{name[:-1]}lora_{name[-1]}.default.weight")
    assert_same_logits(ours, theirs)


def test_ia3(tmp_path):
    ours, theirs = both(tmp_path, {}, "ia3", peft.IA3Config(**TASK))  # peft's own choice of places
    copy_across(ours, theirs, lambda name: name.replace("scale", "ia3_l.default"))
    assert_same_logits(ours, theirs)


@dense_and_moe
def test_prompt_tuning(tmp_path, kind):
    ours, theirs = both(tmp_path, kind, "prompt", peft.PromptTuningConfig(num_virtual_tokens=16, **TASK))
    theirs.prompt_encoder["default"].embedding.weight.data.copy_(ours.embeddings)
    assert_same_logits(ours, theirs)


@dense_and_moe
def test_prefix_tuning(tmp_path, kind):
    ours, theirs = both(tmp_path, kind, "prefix", peft.PrefixTuningConfig(num_virtual_tokens=16, **TASK))
    theirs.prompt_encoder["default"].embedding.weight.data.copy_(ours.prefix.movedim(3, 0).flatten(1))
    assert_same_logits(ours, theirs)
