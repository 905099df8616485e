"""What --shell gguf writes and refuses. test_llama_cpp.py runs the result."""

import json
import sys

import gguf
import pytest

from tests.convert.llama_cpp import export, save_with
from tests.support import MOE, random_model, run, save_model, train_adapter
from xihe.base.errors import UserError
from xihe.convert.gguf import file
from xihe.data.tokenizer import Tokenizer


@pytest.fixture
def checkpoint(tmp_path):
    return save_model(random_model(vocab_size=6400), tmp_path / "out")


def test_a_renormalising_moe_is_refused_with_the_training_flag(tmp_path):
    with pytest.raises(UserError, match="--no-norm_topk_prob"):
        export(save_model(random_model(vocab_size=6400, **MOE), tmp_path), tmp_path / "gguf")
    assert not (tmp_path / "gguf").exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: t.update(normalizer={"type": "NFC"}), "has a normalizer"),
        (lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": r"\s+"}), "none of the patterns"),
        (lambda t: t["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True), "none of the patterns"),
        (lambda t: t["model"].update(ignore_merges=True), "not plain BPE"),
        (lambda t: t["model"]["vocab"].update(other=t["model"]["vocab"].pop("Ā")), "some bytes"),
        (lambda t: t["added_tokens"][-1].update(lstrip=True), "spaces around them"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused(tmp_path, tokenizer, change, reason):
    definition = json.loads(tokenizer.definition)
    change(definition)
    with pytest.raises(UserError, match=reason):
        export(save_with(Tokenizer(json.dumps(definition)), tmp_path), tmp_path / "gguf")


def test_a_tokenizer_in_an_older_spelling_gives_the_same_file(tmp_path, tokenizer, checkpoint):
    definition = json.loads(tokenizer.definition)
    definition["model"]["merges"] = [" ".join(pair) for pair in definition["model"]["merges"]]
    definition["pre_tokenizer"]["pretokenizers"][1]["trim_offsets"] = False
    older = export(save_with(Tokenizer(json.dumps(definition)), tmp_path), tmp_path / "older") / "model-F32.gguf"
    assert older.read_bytes() == (export(checkpoint, tmp_path / "gguf") / older.name).read_bytes()


def test_q8_0_keeps_norms_and_routers_exact_and_odd_widths_in_16_bits(tmp_path):
    checkpoint = save_model(random_model(vocab_size=6400, norm_topk_prob=False, **MOE), tmp_path)
    reader = gguf.GGUFReader(export(checkpoint, tmp_path / "gguf", dtype="q8_0") / "model-Q8_0.gguf")
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    parts = ["attn_norm", "ffn_gate_inp", "attn_q", "ffn_up_exps", "ffn_down_exps"]  # the last has rows of 16
    assert [types[f"blk.1.{part}.weight"] for part in parts] == ["F32", "F32", "Q8_0", "Q8_0", "F16"]


@pytest.mark.parametrize("chat", [True, False])
def test_the_modelfile_has_the_file_template_stops_and_context(tmp_path, chat):
    export(save_model(random_model(vocab_size=6400), tmp_path, chat, context=96), None)
    (folder,) = tmp_path.glob("Random-*-GGUF")
    text = (folder / "Modelfile").read_text()
    lines = text.splitlines()
    assert (folder / lines[0].removeprefix("FROM ")).is_file()
    assert {'PARAMETER stop "<|im_end|>"', 'PARAMETER stop "<|endoftext|>"', "PARAMETER num_ctx 96"} < set(lines)
    assert text.split('"""')[1].count("<|im_start|>assistant" if chat else "{{ .Prompt }}") > 0


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda metadata, _: metadata.update({"llama.rope.freq_base": 1e4}), "another llama.rope.freq_base"),
        (lambda metadata, _: metadata.pop("tokenizer.chat_template"), "another tokenizer.chat_template"),
        (lambda _, tensors: tensors.pop("blk.1.attn_k.weight"), "attn_k.weight is missing"),
        (lambda _, tensors: tensors.update({name: 1.01 * w for name, w in tensors.items()}), "more than rounding"),
    ],
)
def test_a_wrong_file_is_caught_and_not_kept(tmp_path, checkpoint, monkeypatch, spoil, complaint):
    write = file.write

    def write_wrongly(path, metadata, tensors, precision):
        spoil(metadata := dict(metadata), tensors := dict(tensors))
        write(path, metadata, tensors, precision)

    monkeypatch.setattr(file, "write", write_wrongly)
    with pytest.raises(UserError, match=complaint):
        export(checkpoint, tmp_path / "exports" / "gguf", dtype="q8_0")
    assert not list((tmp_path / "exports").iterdir())


def test_an_earlier_export_is_set_aside_and_any_other_folder_refused(tmp_path, checkpoint, capsys):
    export(checkpoint, tmp_path / "gguf")
    assert "by 0 on average and 0 at most" in capsys.readouterr().out
    folder = export(checkpoint, tmp_path / "gguf", dtype="float16")
    assert "by 0 on average" not in capsys.readouterr().out
    assert {path.name for path in folder.iterdir()} == {"model-F16.gguf", "Modelfile", "README.md"}
    assert [path.name for path in checkpoint.save_dir.glob("replaced/**/*.gguf")] == ["model-F32.gguf"]
    with pytest.raises(UserError, match="something other than an export"):
        export(checkpoint, checkpoint.save_dir)


def test_flags_that_do_not_go_together_are_refused(tmp_path, checkpoint, chats):
    with pytest.raises(UserError, match="Add --shell gguf"):
        export(checkpoint, tmp_path / "gguf", shell="auto", dtype="q8_0")
    train_adapter(checkpoint.save_dir, chats, "lora", max_steps=1)
    with pytest.raises(UserError, match="Merge, or use --shell auto"):
        export(checkpoint, tmp_path / "gguf", peft_method="lora", merge=False)


def test_other_shells_do_not_need_the_gguf_package():
    assert run([sys.executable, "-c", "import sys, convert_model; print('gguf' in sys.modules)"]).stdout == "False\n"
