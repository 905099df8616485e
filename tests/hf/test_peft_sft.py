"""peft_sft.py and chat.py --model_path, on the real peft, bitsandbytes and Trainer."""

import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import chat
import peft_sft
from tests.support import CHATS, MOE, SMOL, as_flags, chat_rows, random_model, run, save_model, script, write_rows
from xihe.base.errors import UserError
from xihe.base.files import read_json
from xihe.base.interrupts import Interrupted
from xihe.convert.folder import export
from xihe.dataset import load_data
from xihe.hf import trainer
from xihe.hf.methods import LEARNING_RATES
from xihe.hf.models import load_for_inference
from xihe.inference.generate import generate
from xihe.inference.sampling import Decoding
from xihe.store.runs import read_metrics
from xihe.training.objective import evaluate, next_token_loss

CPU = torch.device("cpu")


def tune(folder, model, data, **settings):
    settings = {"batch_size": 4, "log_interval": 1, "device": "cpu"} | settings
    peft_sft.main(peft_sft.Options(save_dir=folder, model_path=str(model), data_path=[data], **settings))
    (adapter,) = (path for path in (folder / "peft").iterdir() if not path.name.endswith("-best"))
    return adapter, read_metrics(folder / "runs" / adapter.name)


def weights(adapter):
    return load_file(adapter / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name, kind in (("dense", {}), ("moe", MOE)):
        model = random_model(vocab_size=6400, **kind | {"hidden_size": 64, "intermediate_size": 64})
        export(model, save_model(model, folder / "out"), folder / name, "auto", "float32")
    return folder


@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("method", LEARNING_RATES)
def test_each_method_learns_and_loads_again_for_chat(exports, tmp_path, chats, method, kind):
    adapter, rows = tune(
        tmp_path, exports / kind, chats, peft_method=method, batch_size=8, max_steps=6, val_path=[chats]
    )
    assert rows[-1]["val_loss"] < rows[0]["loss"] - 0.01

    decoder, tokenizer, _ = load_for_inference(str(adapter), None, CPU)
    data = load_data([chats], tokenizer, 512)
    assert evaluate(decoder, data, next_token_loss, 3)["loss"] == pytest.approx(rows[-1]["val_loss"], abs=1e-4)
    (reply,) = generate(decoder, [data[0][0][:9].tolist()], Decoding(temperature=0, max_new_tokens=6), [])
    uncached = decoder.model(input_ids=torch.tensor([reply.prompt + reply.tokens[:-1]])).logits
    assert uncached[0, -6:].argmax(-1).tolist() == reply.tokens
    prompts, greedy = [reply.prompt, reply.prompt[:4], reply.prompt[2:]], Decoding(temperature=0, max_new_tokens=6)
    stop = reply.tokens[1:2]  # the first row leaves early
    assert generate(decoder, prompts, greedy, stop) == [generate(decoder, [one], greedy, stop)[0] for one in prompts]


@pytest.mark.parametrize("max_seq_len", [512, 14], ids=["whole", "truncated"])
def test_labels_are_shifted_once_and_no_target_is_lost(tuned, exported, tmp_path, tokenizer, max_seq_len):
    data = write_rows(tmp_path / "new.jsonl", chat_rows([(question, "Paris, 蓝色。") for question, _ in CHATS]))
    _, rows = tune(tmp_path, exported, data, batch_size=3, accumulation_steps=3, max_seq_len=max_seq_len)
    samples = load_data([data], tokenizer, max_seq_len)
    native = evaluate(tuned.load(), samples, next_token_loss, 8)["loss"]
    assert [row["loss"] for row in rows] == [pytest.approx(native, rel=1e-5)]
    assert rows[0]["tokens"] == samples.summary()["tokens"]


@pytest.mark.parametrize(("method", "tolerance"), [("lora", 2e-5), ("prompt", 1e-4)])
def test_the_update_does_not_depend_on_the_batch_split(exports, tmp_path, chats, method, tolerance):
    """The gradients are the sharp check. Adam divides each by its own size, so the rounding in one near 1e-6 moves
    its weight by up to a ten-thousandth of the learning rate, and a prompt's is 0.1: 200 times LoRA's."""
    gradients = []

    def note(optimizer, *_):
        gradients.append([weight.grad.clone() for group in optimizer.param_groups for weight in group["params"]])

    split = {"batch_size": 1, "accumulation_steps": 8, "gradient_checkpointing": True}
    with register_optimizer_step_pre_hook(note):
        whole, _ = tune(tmp_path / "a", exports / "dense", chats, peft_method=method, batch_size=8, epochs=2)
        parts, _ = tune(tmp_path / "b", exports / "dense", chats, peft_method=method, epochs=2, **split)
    first_of_whole, _, first_of_parts, _ = gradients
    torch.testing.assert_close(first_of_parts, first_of_whole, atol=1e-6, rtol=0)
    torch.testing.assert_close(weights(parts), weights(whole), atol=tolerance, rtol=0)


def test_two_ranks_train_what_one_does(exports, tmp_path, chats):
    alone, _ = tune(tmp_path / "a", exports / "dense", chats, batch_size=8, epochs=2)
    flags = as_flags({"model_path": exports / "dense", "save_dir": tmp_path / "b", "batch_size": 4, "epochs": 2})
    run(script("peft_sft.py", chats, "--device", "cpu", *flags, ranks=2))
    torch.testing.assert_close(weights(tmp_path / "b" / "peft" / alone.name), weights(alone), atol=2e-5, rtol=0)


@pytest.mark.parametrize("method", ["lora", "p_tuning", "ln_tuning"])
def test_an_interrupted_run_resumes_exactly(exports, tmp_path, chats, monkeypatch, method):
    settings = {"peft_method": method, "batch_size": 3, "epochs": 3, "lora_dropout": 0.1}
    unbroken, rows = tune(tmp_path / "a", exports / "dense", chats, **settings)

    def signalling(self, args, state, control, **_):
        if state.global_step == 4:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(trainer._RunCallback, "on_step_end", signalling)
        tune(tmp_path / "b", exports / "dense", chats, **settings)
    with pytest.raises(UserError, match="--restart"):
        tune(tmp_path / "b", exports / "dense", chats, **settings | {"epochs": 4})
    resumed, resumed_rows = tune(tmp_path / "b", exports / "dense", chats, **settings)
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    assert [row["loss"] for row in resumed_rows] == [row["loss"] for row in rows]
    record = tmp_path / "b" / "runs" / resumed.name
    assert read_json(record / "run.json")["resumed_at"] == [4]
    assert {path.name for path in record.iterdir()} == {"run.json", "metrics.jsonl", "loss.png"}


def test_a_diverging_run_stops_and_the_earlier_result_is_kept_until_replaced(exports, tmp_path, chats):
    adapter, _ = tune(tmp_path, exports / "dense", chats)
    earlier = weights(adapter)
    with pytest.raises(UserError, match="not finite"):
        tune(tmp_path, exports / "dense", chats, learning_rate=1e30, epochs=3)
    torch.testing.assert_close(weights(adapter), earlier)
    tune(tmp_path, exports / "dense", chats, max_steps=1)
    torch.testing.assert_close([weights(kept) for kept in tmp_path.glob("replaced/*/peft/*")], [earlier])


def test_chat_gives_the_native_answer_and_refuses_a_changed_base(exported, exports, tmp_path, chats, capsys):
    base = shutil.copytree(exported, tmp_path / "base")
    adapter, _ = tune(tmp_path, base, chats, max_steps=1)
    capsys.readouterr()
    for path in (base, adapter):
        chat.main(chat.Options(model_path=str(path), prompt="写一个难字", temperature=0))
    assert capsys.readouterr().out == "龘🙂好\n" * 2
    shutil.copy(exports / "dense" / "model.safetensors", base)
    with pytest.raises(UserError, match="does not hold the weights"):
        chat.main(chat.Options(model_path=str(adapter), prompt="Hi"))
    chat.main(chat.Options(model_path=str(exported), adapter_path=adapter, prompt="1+1=?", temperature=0))
    assert capsys.readouterr().out == "2\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": "q_proj,query"}, "no module named query"),
        ({"peft_method": "prefix", "gradient_checkpointing": True}, "prefix_sft.py"),
        ({"lora_dropout": 0.1}, "dropout"),
    ],
)
def test_what_peft_cannot_do_is_named(exports, tmp_path, chats, settings, message):
    with pytest.raises(UserError, match=message):
        tune(tmp_path, exports / "moe", chats, **settings)


def test_a_wrong_model_path_is_named(tmp_path, chats):
    with pytest.raises(UserError, match="no such folder"):
        tune(tmp_path, tmp_path / "absent", chats)
    with pytest.raises(UserError, match="cannot be loaded"):
        tune(tmp_path, tmp_path, chats)


def test_a_model_from_the_hub(tmp_path, capsys):
    data = write_rows(tmp_path / "one.jsonl", chat_rows([("What is the capital of France?", "Paris.")]))
    adapter, rows = tune(tmp_path, SMOL, data, max_steps=5, learning_rate=1e-3)
    assert rows[-1]["loss"] < rows[0]["loss"] / 2
    capsys.readouterr()
    chat.main(chat.Options(model_path=str(adapter), prompt="What is the capital of France?", temperature=0))
    assert capsys.readouterr().out == "Paris.\n"
