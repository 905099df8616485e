import json
import os
import re
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import convert_model
from tests.convert.llama_cpp import default_distribution
from tests.support import CHATS, MOE, REPO, random_model, run, save_model
from xihe.base.errors import UserError
from xihe.convert import folder as export_folder

IDS = torch.randint(6400, (2, 40), generator=torch.Generator().manual_seed(0))


def convert(checkpoint, folder, **settings):
    convert_model.main(convert_model.Options(save_dir=checkpoint.save_dir, output_path=folder, **settings))
    return folder


def reload(folder, remote=False):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=remote, dtype=torch.float32)


@pytest.mark.parametrize(
    ("shape", "stock_class"),
    [
        ({"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 4}, "LlamaForCausalLM"),
        (MOE, "Qwen2MoeForCausalLM"),
        (MOE | {"norm_topk_prob": False, "num_shared_experts": 2}, "Qwen2MoeForCausalLM"),
        (MOE | {"num_shared_experts": 0, "num_experts_per_topk": 1}, "Qwen2MoeForCausalLM"),
    ],
)
def test_a_moved_export_loads_in_a_stock_class_tied_and_with_our_logits(tmp_path, shape, stock_class):
    model = random_model(vocab_size=6400, **shape)
    exported = reload(shutil.move(convert(save_model(model, tmp_path), tmp_path / "hf"), tmp_path / "elsewhere"))
    assert type(exported).__name__ == stock_class
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    torch.testing.assert_close(exported(IDS).logits, model(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", [{}, MOE], ids=["dense", "moe"])
def test_the_remote_code_shell_handles_padded_batches_and_labels(tmp_path, kind):
    model = random_model(vocab_size=6400, **kind)
    exported = reload(convert(save_model(model, tmp_path), tmp_path / "hf", shell="xihe"), remote=True)
    mask = torch.ones_like(IDS)
    mask[0, :29] = 0
    torch.testing.assert_close(exported(IDS, mask).logits[0, 29:], model(IDS[0, 29:]).logits, rtol=0, atol=1e-4)
    together = exported.generate(IDS, attention_mask=mask, max_new_tokens=6, do_sample=False)
    alone = exported.generate(IDS[:1, 29:], max_new_tokens=6, do_sample=False, use_cache=False)
    assert together[0, 29:].tolist() == alone[0].tolist()
    expected = torch.nn.functional.cross_entropy(model(IDS).logits[:, :-1].mT, IDS[:, 1:])
    torch.testing.assert_close(exported(IDS, labels=IDS).loss, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_exported_chat_model_gives_our_answer_and_stops(tuned, tmp_path, dtype):
    folder = convert(tuned, tmp_path / "hf", dtype=dtype)
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {getattr(torch, dtype)}
    model, tokenizer = reload(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for question, answer in CHATS:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].size(1) :]
        assert tokenizer.decode(reply) == f"{answer}<|im_end|>"


def test_transformers_samples_from_an_export_as_we_do(tmp_path):
    model = random_model(vocab_size=6400)
    exported = reload(convert(save_model(model, tmp_path), tmp_path / "hf"))
    (scores,) = exported.generate(IDS[:1], max_new_tokens=1, output_scores=True, return_dict_in_generate=True).scores
    wanted = default_distribution(model(IDS[0]).logits[-1])
    assert wanted.count_nonzero() > 50  # its own top_k
    torch.testing.assert_close(scores[0].softmax(dim=0), wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize("role", ["Base", "Instruct"])
def test_the_cards_example_runs_and_the_card_names_no_private_path(tuned, tmp_path, monkeypatch, capsys, role):
    monkeypatch.chdir(convert(tuned, tmp_path / "hf", role=role))
    card = (tmp_path / "hf" / "README.md").read_text(encoding="utf-8")
    scope = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], scope)
    assert scope["output"].size(1) > scope["inputs"]["input_ids"].size(1)
    assert ".jsonl" not in card and str(tuned.save_dir) not in card


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        ("config.json", {"norm_topk_prob": False}, "logits differ"),
        ("config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, "logits differ"),
        ("config.json", {"num_hidden_layers": 3}, "tensors do not match"),
        ("generation_config.json", {"eos_token_id": [0]}, "other stop tokens"),
        ("generation_config.json", {"no_repeat_ngram_size": 1}, "greedy reply differs"),
        ("tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"}, "chat template"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "other token ids"),
    ],
)
def test_a_wrong_export_is_caught_and_not_kept(tmp_path, monkeypatch, file, change, complaint):
    verify = export_folder.verify

    def spoil_then_verify(draft, *arguments, **keywords):
        (draft / file).write_text(json.dumps(json.loads((draft / file).read_bytes()) | change))
        return verify(draft, *arguments, **keywords)

    monkeypatch.setattr(export_folder, "verify", spoil_then_verify)
    with pytest.raises(UserError, match=complaint):
        convert(save_model(random_model(vocab_size=6400, **MOE), tmp_path), tmp_path / "exports" / "hf")
    assert not list((tmp_path / "exports").iterdir())


def test_an_earlier_export_is_set_aside_and_any_other_folder_refused(tmp_path):
    checkpoint = save_model(random_model(vocab_size=6400), tmp_path / "out")
    (convert(checkpoint, tmp_path / "hf") / "notes.txt").write_text("mine")
    convert(checkpoint, tmp_path / "hf")
    assert [path.read_text() for path in (tmp_path / "out" / "replaced").rglob("notes.txt")] == ["mine"]
    with pytest.raises(UserError, match="something other than an export"):
        convert(checkpoint, tmp_path / "out")
    with pytest.raises(UserError, match="Use llama"):
        convert(checkpoint, tmp_path / "new", shell="qwen2moe")


@pytest.mark.skipif(not os.environ.get("XIHE_TEST_TRANSFORMERS_4"), reason="needs a folder that holds transformers 4")
def test_exports_pass_the_same_check_under_transformers_4(tmp_path):
    save_model(random_model(vocab_size=6400), tmp_path / "dense")
    save_model(random_model(vocab_size=6400, **MOE), tmp_path / "moe")
    program = (
        "import sys, transformers, convert_model as c, pathlib\n"
        "print(transformers.__version__)\n"
        "for kind, shell in [('dense', 'auto'), ('moe', 'auto'), ('moe', 'xihe')]:\n"
        "    c.main(c.Options(save_dir=pathlib.Path(kind), shell=shell))"
    )
    path = os.pathsep.join([os.environ["XIHE_TEST_TRANSFORMERS_4"], str(REPO)])
    output = run([sys.executable, "-c", program], cwd=tmp_path, PYTHONPATH=path).stdout
    assert output.startswith("4.") and output.count("same token ids") == 3
