"""Every command on an imported model, and the faults that a bias, an untied head or a padded vocabulary invite."""

import copy
import shutil
import sys

import pytest
import torch

import xihe
from tests.families import import_family, load_theirs, their_tokenizer
from tests.serving.conftest import running
from tests.support import (
    CHATS,
    assert_same_weights,
    chat_rows,
    column,
    interrupted,
    record,
    run,
    script,
    weights_of,
    write_rows,
)
from xihe.adapters import METHODS
from xihe.base.files import file_fingerprint
from xihe.data.records import Turn
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import find_role, find_saved
from xihe.store.weights import trained_weights

IDS = torch.randint(256, (1, 40), generator=torch.Generator().manual_seed(0))
QUESTIONS, ANSWERS = (list(side) for side in zip(*CHATS[:6], strict=True))
LEARN = {"max_steps": 60, "learning_rate": 1e-2, "device": "cpu"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        family: import_family(family, tmp_path_factory.mktemp(family), dtype=torch.bfloat16)
        for family in ("qwen2", "qwen3")
    }


@pytest.fixture
def imported(sources, tmp_path, request):
    """Qwen2 has biases, and Qwen3 a head of its own. Both have a padded vocabulary."""
    source = sources[getattr(request, "param", "qwen2")]
    return Checkpoint(shutil.copytree(source.save_dir, tmp_path / "out"), source.name, source.role)


both = pytest.mark.parametrize("imported", ["qwen2", "qwen3"], indirect=True)


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", [{"prompt": q, "chosen": a, "rejected": "No."} for q, a in CHATS])


@both
def test_each_stage_needs_only_its_data_and_leaves_the_import_alone(imported, documents, chats, pairs):
    before, folder = file_fingerprint(imported.weights_path), imported.save_dir
    stages = [("cpt", documents, {}), ("lora_sft", chats, {}), ("dpo", pairs, {})]
    stages += [("distillation", chats, {"teacher_name": "Source"}), ("full_sft", chats, {})]
    for stage, data, flags in stages:
        settings = record(getattr(xihe, stage)(data, save_dir=folder, **flags).target)["settings"]
        start = "Source-CPT" if stage == "full_sft" else "Source-Imported"
        assert (settings["starting role"], settings["--optimizer"]) == (start, "adamw")
    assert file_fingerprint(imported.weights_path) == before and not (folder / "replaced").exists()
    assert xihe.load(folder).name == "Source-Instruct" and xihe.load(folder, "CPT").is_chat
    assert find_saved(folder, None, "LoRA-Default").facts().source == find_role(folder, None, "DPO").facts().source
    assert find_role(folder, None, "DPO").facts().source["license"] == "mit"


def test_defaults_follow_the_origin_of_the_weights_and_a_flag_wins(imported, tuned, chats, tmp_path):
    def settings(folder, **flags):
        found = record(xihe.full_sft(chats, save_dir=folder, save_as="New", max_steps=1, **flags).target)["settings"]
        return found["--optimizer"], found["--learning_rate"]

    assert settings(shutil.copytree(tuned.save_dir, tmp_path / "own")) == ("muon", 5e-4)
    assert settings(imported.save_dir) == settings(imported.save_dir, init_from="New") == ("adamw", 1e-4)
    assert settings(imported.save_dir, optimizer="muon", learning_rate=5e-4) == ("muon", 5e-4)


def test_the_validation_before_the_first_update_is_the_untuned_loss_and_outlives_a_resume(imported, chats, capsys):
    flags = {"save_dir": imported.save_dir, "val_path": chats, "batch_size": 2, "device": "cpu"}
    with interrupted(2):
        xihe.lora_sft(chats, **flags)
    initial = record(xihe.lora_sft(chats, **flags).target)["initial_val_loss"]
    untuned = xihe.eval_model(chats, save_dir=imported.save_dir)["loss"]
    assert initial == pytest.approx(untuned, abs=1e-5)
    assert capsys.readouterr().err.count(f"step 0/4  val_loss {initial:.4f}") == 1


def test_a_run_that_writes_its_own_default_start_resumes_from_the_import(imported, documents):
    flags = {"save_dir": imported.save_dir, "max_steps": 3, "device": "cpu"}
    with interrupted(2):
        xihe.cpt(documents, save_as="Base", **flags)
    resumed = xihe.cpt(documents, save_as="Base", **flags)
    assert_same_weights(resumed.target, xihe.cpt(documents, init_from="Imported", **flags).target)


@both
@pytest.mark.parametrize("method", METHODS)
def test_every_adapter_learns_on_a_half_precision_base(imported, chats, method):
    flags = {"max_steps": 8, "val_path": chats, "dtype": "bfloat16", "device": "cpu"}
    result = getattr(xihe, f"{method}_sft")(chats, save_dir=imported.save_dir, **flags)
    before, after = record(result.target)["initial_val_loss"], result.metrics["val_loss"]
    assert after < before
    scored = xihe.eval_model(chats, save_dir=imported.save_dir, peft_method=method)["loss"]
    assert scored == pytest.approx(after, abs=0.03)
    if record(result.target)["precision"] == "bfloat16":
        assert record(result.target)["frozen_bytes"] < 1.05 * imported.weights_path.stat().st_size


@both
@pytest.mark.parametrize("method", ["lora", "qlora", "ia3"])
def test_a_merged_export_keeps_the_biases_and_the_head(imported, chats, method):
    getattr(xihe, f"{method}_sft")(chats, save_dir=imported.save_dir, max_steps=3, learning_rate=5e-2)
    adapted = find_saved(imported.save_dir, None, f"{METHODS[method].title}-Default").load()
    exported = load_theirs(xihe.convert_model(save_dir=imported.save_dir, peft_method=method))
    torch.testing.assert_close(exported(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


def test_a_base_that_is_quantised_as_it_is_read_equals_one_quantised_afterwards_and_has_its_biases(imported):
    streamed, whole = (METHODS["qlora"]().apply(imported.load(four_bit=way), None) for way in (True, False))
    torch.testing.assert_close(streamed(IDS).logits, whole(IDS).logits, atol=0, rtol=0)
    bias = weights_of(imported)["layers.0.self_attn.k_proj.bias"].float()
    torch.testing.assert_close(streamed.layers[0].self_attn.k_proj(torch.zeros(1, 64))[0], bias)
    assert all(name.endswith((".A", ".B")) for name in trained_weights(streamed))


def test_loading_draws_no_random_weights(imported):
    state = torch.get_rng_state()
    imported.load()
    assert torch.equal(torch.get_rng_state(), state)


@both
def test_a_model_has_nothing_to_learn_from_itself(imported, chats):
    result = xihe.distillation(chats, save_dir=imported.save_dir, teacher_name="Source", max_steps=1, device="cpu")
    assert result.metrics["kl"] == pytest.approx(0, abs=1e-5)


def test_an_import_teaches_and_learns_across_vocabularies(imported, tuned, chats, tmp_path):
    for path in tuned.save_dir.glob(f"{tuned.name}-*"):
        shutil.copy(path, imported.save_dir)
    for student, teacher in [("Source", tuned.name), (tuned.name, "Source")]:
        result = xihe.distillation(chats, save_dir=imported.save_dir, model_name=student, teacher_name=teacher)
        assert result.target.role == "Distill-ULD" and result.metrics["paired"] > 0.3
    xihe.full_sft(chats, save_dir=imported.save_dir, model_name="Source", **LEARN)
    path = xihe.distill_generate(
        chats, save_dir=imported.save_dir, teacher_name="Source", output_path=tmp_path / "a.jsonl"
    )
    assert "我是羲和。" in path.read_text(encoding="utf-8")


def test_the_vocabularys_padding_is_never_sampled(imported):
    model = xihe.load(imported.save_dir, device="cpu")
    conversation = model.conversation(temperature=50, top_p=1, seed=0, max_new_tokens=1)
    seen = set()
    with pytest.warns(xihe.CutOffWarning):
        for conversation.decoding.seed in range(80):
            conversation.history.clear()
            conversation.chat("Hi")
            seen |= set(conversation.last_reply.tokens)
    assert len(seen) > 40 and max(seen) < model.tokenizer.vocab_size == model.module.config.vocab_size - 37


@pytest.mark.parametrize("imported", ["qwen3"], indirect=True)
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_two_ranks_train_it_as_one_does(imported, chats, mode):
    flags = ["--save_dir", imported.save_dir, "--max_steps", 3, "--val_path", chats, "--device", "cpu"]
    run(script("full_sft.py", chats, *flags, "--batch_size", 2, "--parallel", mode, ranks=2))
    alone = xihe.full_sft(chats, save_dir=imported.save_dir, save_as="One", max_steps=3, val_path=chats, batch_size=4)
    together = imported.as_role("Instruct")
    assert column(together, "val_loss") == pytest.approx(column(alone.target, "val_loss"), abs=1e-4)
    torch.testing.assert_close(weights_of(together), weights_of(alone.target), atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "llama3"])
@pytest.mark.parametrize("has_template", [False, True])
def test_a_base_model_gets_a_chat_format_and_learns_to_stop(tmp_path, family, has_template):
    """Some base models carry a template whose end token they never learned."""
    theirs = copy.deepcopy(their_tokenizer(family))
    theirs.eos_token = "<|endoftext|>" if family == "qwen2" else "<|end_of_text|>"
    theirs.chat_template = theirs.chat_template if has_template else None
    base = import_family(family, tmp_path, tokenizer=theirs, eos_token_id=theirs.eos_token_id)
    assert not base.facts().chat
    xihe.full_sft(write_rows(tmp_path / "chats.jsonl", chat_rows(CHATS[:6])), save_dir=base.save_dir, **LEARN)
    assert xihe.load(base.save_dir).generate(QUESTIONS, temperature=0) == ANSWERS
    folder = xihe.convert_model(save_dir=base.save_dir)
    assert xihe.load(model_path=folder).generate(QUESTIONS, temperature=0) == ANSWERS


@pytest.mark.parametrize("family", ["qwen2", "llama3"])
def test_the_server_answers_in_the_models_format_and_parses_its_kind_of_tool_call(tmp_path, family):
    role, tools = import_family(family, tmp_path), [{"type": "function", "function": {"name": "weather"}}]
    call = Turn("assistant", "", calls=({"name": "weather", "arguments": {"city": "北"}},))
    ask = [{"role": "user", "content": "冷吗？"}]
    rows = [*chat_rows(CHATS[:2]), {"messages": [*ask, call.as_message()], "tools": tools}]
    xihe.full_sft(write_rows(tmp_path / "chats.jsonl", rows), save_dir=role.save_dir, max_seq_len=1024, **LEARN)
    with running(role.save_dir) as server:
        create = server.client.chat.completions.create
        plain = create(model="xihe", messages=[{"role": "user", "content": QUESTIONS[0]}])
        calling = create(model="xihe", messages=ask, tools=tools)
    assert (plain.choices[0].message.content, plain.choices[0].finish_reason) == (ANSWERS[0], "stop")
    (made,) = calling.choices[0].message.tool_calls
    assert (made.function.name, made.function.arguments) == ("weather", '{"city": "北"}')
    prompt = their_tokenizer(family).apply_chat_template(ask, tools=tools, add_generation_prompt=True)["input_ids"]
    assert calling.usage.prompt_tokens == len(prompt)


def test_a_base_and_its_instruct_version_share_a_folder(sources, tmp_path, chats):
    """Model-Instruct-best.pth is the first model's, not a role named best of the second."""
    for name in ("Model", "Model-Instruct"):
        xihe.import_model(model_path=sources["qwen2"].save_dir.with_name("Source"), save_dir=tmp_path, model_name=name)
    xihe.full_sft(chats, save_dir=tmp_path, model_name="Model", val_path=chats)
    assert find_role(tmp_path, "Model", "Instruct-best").name == "Model"
    assert find_role(tmp_path, "Model-Instruct", None).roles() == ["Imported"]


def test_training_and_chat_on_it_never_import_transformers(imported, chats):
    program = f"""import sys, xihe
xihe.lora_sft({chats!r}, max_steps=1)
xihe.chat(peft_method="lora", prompt="Hi", max_new_tokens=2)
sys.exit("transformers" in sys.modules)"""
    run([sys.executable, "-c", program], cwd=imported.save_dir.parent)
