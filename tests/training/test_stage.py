"""Which weights a stage starts from, and what the result is said to be."""

import shutil

import pytest

import chat
import xihe
from tests.support import assert_same_weights, chat_rows, interrupted, record, train, write_rows
from xihe.base.files import read_json
from xihe.data.records import Turn
from xihe.store.find import find_saved

FAST = {"max_steps": 1, "device": "cpu"}
LONG = "水 the cat runs。" * 200


@pytest.fixture
def out(tmp_path, documents):
    return train(tmp_path / "out", documents, max_steps=1).save_dir


def length_of(folder, role):
    return find_saved(folder, None, role).facts().max_seq_len


def tokens_in(tokenizer, question, answer):
    """Up to the token that ends the answer."""
    return len(tokenizer.chat_prompt([Turn("user", question)])) + len(tokenizer.encode(answer)) + 1


def test_dpo_on_short_pairs_leaves_the_length_in_the_config_and_the_export(tmp_path, chats):
    train(tmp_path, write_rows(tmp_path / "d.jsonl", [{"text": LONG}]), max_seq_len=256, max_steps=1)
    xihe.full_sft(chats, save_dir=tmp_path, **FAST)
    pairs = write_rows(tmp_path / "p.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    xihe.dpo(pairs, save_dir=tmp_path, **FAST)
    assert [length_of(tmp_path, role) for role in ("Base", "Instruct", "DPO")] == [256] * 3
    assert (
        read_json(xihe.convert_model(save_dir=tmp_path, role="DPO") / "config.json")["max_position_embeddings"] == 256
    )


def test_a_later_stage_raises_the_length_as_far_as_its_samples_reach(out, tokenizer):
    answers = ["水。" * count for count in (20, 30, 40)]
    reach = [tokens_in(tokenizer, "q", answer) for answer in answers]
    chats = [write_rows(out / f"{n}.jsonl", chat_rows([("q", answer)])) for n, answer in enumerate(answers)]
    xihe.full_sft(chats[0], save_dir=out, **FAST)
    xihe.full_sft(chats[2], save_dir=out, save_as="Cut", max_seq_len=50, **FAST)
    xihe.lora_sft(chats[2], save_dir=out, **FAST)
    pairs = write_rows(out / "p.jsonl", [{"prompt": "q", "chosen": "好", "rejected": answers[1]}])
    xihe.dpo(pairs, save_dir=out, **FAST)
    xihe.dpo(pairs, save_dir=out, peft_method="lora", save_as="Both", **FAST)
    lengths = [length_of(out, role) for role in ("Instruct", "DPO", "LoRA-Default", "Both", "Cut")]
    assert lengths == [*reach, reach[2], 50]


def test_a_sample_that_the_run_never_draws_does_not_count(out):
    data, lengths = write_rows(out / "c.jsonl", chat_rows([("q", "a"), ("r", LONG)])), set()
    for seed in range(4):
        result = xihe.full_sft(data, save_dir=out, batch_size=1, seed=seed, **FAST)
        lengths.add((record(result.target)["tokens"] > 32, length_of(out, "Instruct")))
    assert lengths == {(False, 32), (True, 512)}


def test_pretraining_on_short_documents_does_not_claim_the_flags_length(tmp_path, documents, tokenizer, capsys):
    assert train(tmp_path / "a", documents, max_seq_len=1024, max_steps=1).facts().max_seq_len == 128
    assert "context is 128 tokens, not 1,024" in capsys.readouterr().err
    done = train(tmp_path / "b", write_rows(tmp_path / "d.jsonl", [{"text": LONG[:500]}]), max_seq_len=1024)
    assert done.facts().max_seq_len == len(tokenizer.encode(LONG[:500])) + 2  # and a marker at each end


def test_cpt_leaves_a_chat_model_one_and_says_so(out, chats, documents, capsys):
    xihe.full_sft(chats, save_dir=out, **FAST)
    assert not xihe.cpt(documents, save_dir=out, **FAST).target.facts().chat
    assert xihe.cpt(documents, save_dir=out, init_from="Instruct", **FAST).target.facts().chat
    assert capsys.readouterr().err.count("Tiny-CPT stays a chat model") == 1


def first_line(capsys, stage, data, **flags):
    capsys.readouterr()
    getattr(xihe, stage)(data, **FAST | flags)
    return capsys.readouterr().err.splitlines()[0]


def test_sft_starts_from_cpt_while_that_descends_from_the_present_base(out, chats, documents, capsys):
    xihe.cpt(documents, save_dir=out, **FAST)
    assert first_line(capsys, "full_sft", chats, save_dir=out).startswith("Starting from Tiny-CPT")
    named = xihe.full_sft(chats, save_dir=out, init_from="CPT", save_as="Named", **FAST).target
    assert_same_weights(named, named.as_role("Instruct"))
    for _ in range(2):
        xihe.cpt(documents, save_dir=out, init_from="CPT", **FAST)
    assert first_line(capsys, "full_sft", chats, save_dir=out).startswith("Starting from Tiny-CPT")
    assert first_line(capsys, "full_sft", chats, save_dir=out, init_from="Base") == "Starting from Tiny-Base"
    train(out, documents, max_steps=2)
    line = first_line(capsys, "full_sft", chats, save_dir=out)
    assert line.startswith("Starting from Tiny-Base, since CPT") and "--init_from CPT" in line


def test_sft_after_cpt_on_an_import_starts_from_cpt(tmp_path, exported, chats, documents, capsys):
    xihe.import_model(model_path=exported, save_dir=tmp_path, model_name="M")
    xihe.cpt(documents, save_dir=tmp_path, **FAST)
    assert first_line(capsys, "full_sft", chats, save_dir=tmp_path).startswith("Starting from M-CPT")


def test_a_run_that_the_released_code_began_from_base_resumes_beside_a_cpt(tmp_path, chats, documents, capsys):
    folder = shutil.copytree(xihe.ROOT / "tests" / "stored" / "v1", tmp_path / "out")
    xihe.cpt(documents, save_dir=folder, max_seq_len=16, **FAST)
    flags = {"save_dir": folder, "batch_size": 2, "learning_rate": 1e-2, "max_steps": None}
    assert first_line(capsys, "full_sft", chats, **flags) == "Starting from Old-Base"
    assert not (folder / "replaced").exists()
    assert first_line(capsys, "full_sft", chats, **flags).startswith("Starting from Old-CPT")


def test_restart_takes_the_default_anew(out, chats, documents, capsys):
    with interrupted(1):
        xihe.full_sft(chats, save_dir=out, batch_size=2, device="cpu")
    xihe.cpt(documents, save_dir=out, **FAST)
    assert first_line(capsys, "full_sft", chats, save_dir=out, restart=True).startswith("Starting from Tiny-CPT")


def test_every_stages_first_line_names_its_start_and_no_line_repeats(out, chats, documents, exported, capsys):
    pairs = write_rows(out / "p.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    for stage, data, flags, start in [
        ("full_sft", chats, {}, "Tiny-Base"),
        ("cpt", documents, {}, "Tiny-Base"),
        ("lora_sft", chats, {}, "Tiny-Instruct"),
        ("distillation", chats, {"teacher_name": "Tiny"}, "Tiny-Instruct"),
        ("dpo", pairs, {}, "Tiny-Instruct"),
        ("dpo", pairs, {"peft_method": "lora"}, "Tiny-Instruct, with Tiny-LoRA-Default merged in"),
        ("peft_sft", chats, {"model_path": exported}, exported),
        ("trl_dpo", pairs, {"model_path": exported}, exported),
        ("pretrain", documents, shape, "random weights"),
    ]:
        capsys.readouterr()
        getattr(xihe, stage)(data, save_dir=out, dtype="float16", **FAST | flags)
        printed = capsys.readouterr().err
        assert printed.splitlines()[0] == f"Starting from {start}"
        assert printed.count("Starting from") == printed.count("Using float32") == 1


def test_an_adapter_named_imported_is_not_called_untuned(out, chats, capsys):
    adapter = xihe.lora_sft(chats, save_dir=out, init_from="Base", adapter_name="Imported", **FAST).path
    chat.main(chat.Options(save_dir=out, adapter_path=adapter, prompt="a", max_new_tokens=1))
    assert "untuned" not in capsys.readouterr().err
