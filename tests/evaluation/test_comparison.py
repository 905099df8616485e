"""Several models on several files."""

import gc
import shutil
import weakref

import pytest
import torch

from tests.support import CHATS, MOE, chat_rows, random_model, save_model, train_adapter, write_rows
from xihe.base.errors import UserError
from xihe.data.tokenizer import Tokenizer
from xihe.evaluation.answers import repetition
from xihe.model import XiheForCausalLM
from xihe.store.artifact import Description, RoleFacts
from xihe.store.checkpoint import Checkpoint

PAIRS = [{"prompt": question, "chosen": answer, "rejected": "No."} for question, answer in CHATS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, chats, own_environment):
    """Base was trained at 16 tokens, Instruct at 128."""
    folder = tmp_path_factory.mktemp("models")
    save_model(random_model(1, vocab_size=6400), folder, chat=False, context=16)
    save_model(random_model(2, vocab_size=6400), folder)
    train_adapter(folder, chats, "lora", max_steps=2, adapter_name="Mine")
    return folder


def test_every_result_is_that_of_the_model_alone_at_the_shortest_length(folder, documents, chats, tmp_path, evaluate):
    files = [documents, chats, write_rows(tmp_path / "pairs.jsonl", PAIRS)]
    together = evaluate(folder, *files, "--compare", "Base,Random-Instruct", "LoRA-Mine")
    assert "loss" not in together
    alone = [
        evaluate(folder, file, *model, "--max_seq_len", length)["results"][0]
        for model in (["--role", "Base"], ["--role", "Instruct"], ["--peft_method", "lora"])
        for file, length in zip(files, (16, 16, 1024), strict=True)
    ]
    assert together["results"] == alone
    assert [result["kind"] for result in alone] == ["text", "chat", "pair"] * 3
    assert len({result["loss"] for result in alone}) == 9


def test_one_model_is_in_memory_at_a_time(folder, tmp_path, evaluate, monkeypatch):
    built, build = [], XiheForCausalLM.from_state_dict

    def watching(config, weights):
        assert not any(model() for model in built)
        built.append(weakref.ref(model := build(config, weights)))
        return model

    monkeypatch.setattr(XiheForCausalLM, "from_state_dict", watching)
    pairs = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    gc.disable()  # a cycle would keep a model until some later collection
    try:
        found = evaluate(folder, pairs, "--compare", "LoRA-Mine,Base,Instruct", "--reference", "Instruct")
    finally:
        gc.enable()
    assert len(built) == 4
    assert (found["results"][2]["reward_margin"], found["results"][2]["reward_accuracy"]) == (0, 0.5)


def test_the_table_has_a_column_for_each_model_and_a_block_for_each_entry(folder, chats, tmp_path, evaluate):
    for name in ("a", "b"):
        write_rows((tmp_path / name).mkdir() or tmp_path / name / "same.jsonl", [{"text": name * 9}])
    flags = [tmp_path / "a" / "same.jsonl", tmp_path / "b" / "same.jsonl", tmp_path / "b", chats]
    flags += ["--role", "Base", "--compare", folder / "lora" / "Random-LoRA-Mine.pth"]
    results, lines = evaluate(folder, *flags)["results"], evaluate(folder, *flags, "--no-json").splitlines()
    assert lines[0].split() == ["Base", "LoRA-Mine"]
    assert [line.split(":")[0] for line in lines[:-3] if line[0] != " "] == [
        *("a/same.jsonl", "b/same.jsonl", "b", "chats.jsonl")
    ]
    assert lines[-7].split() == ["answer", "loss", f"{results[3]['loss']:.4f}", f"{results[7]['loss']:.4f}"]
    assert " ".join(lines[-4].split()) == "in training data unknown 8 of 8"
    assert "flatter" in lines[-3] and "exact copies" in lines[-2] and "--prompts" in lines[-1]


def test_expert_load_is_the_routers_choices(tmp_path, tokenizer, evaluate):
    model, text, chosen = random_model(vocab_size=6400, **MOE), "月亮绕着地球转, and the river runs east.", []
    save_model(model, tmp_path)
    for layer in model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, scores: chosen.append(scores.topk(2).indices.flatten()))
    model(torch.tensor(tokenizer.text_prompt(text)))
    found = evaluate(tmp_path, write_rows(tmp_path / "d.jsonl", [{"text": text}]))["expert_load"]["Random-Instruct"]
    assert found == [pytest.approx((row.bincount(minlength=4) / len(row)).tolist()) for row in chosen]


def test_learned_answers_come_back_and_stop_unless_cut(tuned, chats, tokenizer, evaluate):
    found = evaluate(tuned.save_dir, "--prompts", chats, "--batch_size", 3)
    assert [(answer["prompt"], answer["answer"]) for answer in found["answers"]] == CHATS
    lengths = [len(tokenizer.encode(answer)) for _, answer in CHATS]
    assert (found["stop_rate"], found["mean_length"], found["in_training"]) == (1, sum(lengths) / 8, 8)
    cut = evaluate(tuned.save_dir, "--prompts", chats, "--max_new_tokens", 4)
    wrong = [
        answer["answer"].rstrip("!.。") != wanted.rstrip("!.。")
        for answer, (_, wanted) in zip(cut["answers"], CHATS, strict=True)
    ]
    faults = [["wrong"] * is_wrong + ["did not stop"] * (n >= 4) for is_wrong, n in zip(wrong, lengths, strict=True)]
    assert [answer["failures"] for answer in cut["answers"]] == faults and any(wrong)
    assert (found["failure_rate"], cut["failure_rate"]) == (0, 1 - cut["stop_rate"])
    assert 0 < cut["stop_rate"] == sum(n < 4 for n in lengths) / 8 < 1


def test_repetition_is_the_share_of_repeated_4_grams():
    assert [repetition(tokens) for tokens in ([], [1] * 3, range(9), [1] * 7, [1, 2] * 4)] == [0, 0, 0, 3 / 4, 3 / 5]


@pytest.mark.parametrize(
    ("name", "content", "flag"),
    [
        ("p.txt", "\ufeff你好\r\n\r\nWhy, then?\r\n", "--prompts"),
        ("p.csv", 'id,Prompt\n1,你好\n2,"Why, then?"\n', "--data_path"),
        ("p.json", '[{"question": "你好"}, {"question": "Why, then?"}]', "--data_path"),
        ("p.jsonl", '{"text": "你好"}\n{"messages": [{"role": "user", "content": "Why, then?"}]}', "--prompts"),
    ],
)
def test_prompts_are_read_as_people_save_them_and_sampled_repeatably(folder, tmp_path, evaluate, name, content, flag):
    (tmp_path / name).write_bytes(content.encode())
    flags = [flag, tmp_path / name, "--decode_strategy", "sample", "--max_new_tokens", 3]
    answers = evaluate(folder, *flags)["answers"]
    assert [answer["prompt"] for answer in answers] == ["你好", "Why, then?"]
    assert answers == evaluate(folder, *flags, "--batch_size", 1)["answers"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data_path or --prompts is required"),
        ("chats.jsonl --compare Base,Nope", "no role or adapter named Nope. Choose among: Base, Instruct, LoRA-Mine"),
        ("chats.jsonl --role Base --compare Base", "Random-Base is named twice"),
        ("chats.jsonl --reference Base", "--reference is for files of preference pairs"),
        ("typo.jsonl", "line 1: expected the keys"),
        (".", "mixes kinds of data"),
        ("prompts.jsonl --max_seq_len 4", "no row fits --max_seq_len 4"),
    ],
)
def test_a_mistake_is_named(folder, tmp_path, monkeypatch, evaluate, flags, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "chats.jsonl", chat_rows(CHATS))
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Why?"}])
    write_rows(tmp_path / "typo.jsonl", [{"prompt": "Why?", "anwser": "So."}])
    with pytest.raises(UserError, match=message):
        evaluate(folder, *flags.split())


def test_another_model_is_compared_only_under_the_same_tokenizer(folder, tmp_path, documents, tokenizer, evaluate):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model, other = random_model(vocab_size=6400, **MOE), Tokenizer(tokenizer.definition.replace("<think>", "<ponder>"))
    for name, its_tokenizer in (("Same", tokenizer), ("Other", other)):
        description = Description(model.config, its_tokenizer, RoleFacts(False, 32, 1e6))
        Checkpoint(tmp_path, name, "Base").store(model.state_dict(), description)
    assert list(evaluate(tmp_path, documents, "--compare", "Random-Base,Same-Base")["expert_load"]) == ["Same-Base"]
    with pytest.raises(UserError, match="different tokenizers"):
        evaluate(tmp_path, documents, "--compare", "Random-Base,Other-Base")
