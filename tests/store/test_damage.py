"""The files in tests/stored are the released code's, so these checks hold for what users already have."""

import io
import shutil
import signal

import pytest
import torch
import torch.utils.serialization

import xihe
from tests.store.mishaps import zero
from tests.support import REPO, assert_same_weights, interrupted, train, weights_of
from xihe.base.errors import UserError
from xihe.base.interrupts import Interrupted
from xihe.hf import trainer
from xihe.store.find import find_role, find_saved
from xihe.store.seen import Seen
from xihe.store.weights import load_tensors

STORED = REPO / "tests" / "stored"
RESUMED = {"batch_size": 2, "learning_rate": 1e-2, "device": "cpu"}


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(STORED / "v1", tmp_path / "out")


def largest(tensors):
    return max(tensors.values(), key=torch.Tensor.numel).numpy().tobytes()


def test_zeroed_weights_are_noticed_by_whatever_reads_them(old, chats):
    base = find_role(old, None, "Base")
    zero(base.weights_path, 16, largest(weights_of(base)))
    weights_of(base)  # torch itself sees nothing wrong
    for use in (
        lambda: xihe.load(old, "Base"),
        lambda: xihe.load(old, "LoRA-Default"),
        lambda: xihe.convert_model(save_dir=old, role="Base"),
        lambda: xihe.lora_sft(chats, save_dir=old, init_from="Base"),
    ):
        with pytest.raises(UserError, match=r"Old-Base\.pth is damaged"):
            use()


@pytest.mark.parametrize("form", ["no checksums", "no archive"])
def test_a_file_that_torch_wrote_without_checksums_opens(tmp_path, form):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"a": torch.ones(3)}, tmp_path / "f", _use_new_zipfile_serialization=form != "no archive")
    assert load_tensors(tmp_path / "f")["a"].tolist() == [1, 1, 1]


def test_a_zeroed_adapter_is_noticed(old):
    path = find_saved(old, None, "LoRA-Default").weights_path
    zero(path, 8, largest(load_tensors(path)["weights"]))
    with pytest.raises(UserError, match=r"LoRA-Default\.pth is damaged"):
        xihe.load(old, "LoRA-Default")


def test_a_zeroed_resume_state_is_refused_and_restart_starts_over(old, chats):
    path = old / "runs" / "Old-Instruct" / "resume.pt"
    zero(path, 16, largest(load_tensors(path)["weights"]))
    with pytest.raises(UserError, match=r"resume\.pt is damaged"):
        xihe.full_sft(chats, save_dir=old, **RESUMED)
    assert xihe.full_sft(chats, save_dir=old, restart=True, **RESUMED).steps == 4


def test_zeroes_anywhere_in_a_resume_state_are_noticed(tmp_path, documents):
    with interrupted(2):
        train(tmp_path, documents)
    path = tmp_path / "runs" / "Tiny-Base" / "resume.pt"
    whole = path.read_bytes()
    for at in range(0, len(whole), 1 << 16):
        path.write_bytes((whole[:at] + bytes(1 << 16) + whole[at + (1 << 16) :])[: len(whole)])
        with pytest.raises(UserError, match="is damaged"):
            load_tensors(path)


def test_zeroed_fsdp_shards_are_noticed(old, chats):
    run_dir = shutil.copytree(STORED / "v1-fsdp", old / "runs" / "Old-Instruct", dirs_exist_ok=True)
    content = (path := run_dir / "optimizer-2" / "__1_0.distcp").read_bytes()
    first_archive = content[: content.index(b"PK\5\6") + 22]  # up to the end of its closing record
    zero(path, 8, torch.load(io.BytesIO(first_archive)).numpy().tobytes())
    with pytest.raises(UserError, match=r"optimizer-2 is missing or damaged \(BadZipFile"):
        xihe.full_sft(chats, save_dir=old, **RESUMED)


def test_a_damaged_log_or_record_does_not_stop_a_resume(tmp_path, documents, capsys):
    with interrupted(4):
        train(tmp_path / "a", documents)
    for name in ("run.json", "metrics.jsonl"):
        zero(tmp_path / "a" / "runs" / "Tiny-Base" / name, 30)
    assert_same_weights(*(train(tmp_path / name, documents) for name in "ab"))
    printed = capsys.readouterr().err
    assert "run.json is damaged" in printed and "metrics.jsonl has 1 damaged line" in printed


def test_damaged_hashes_count_as_unknown(tmp_path, documents):
    run_dir = train(tmp_path, documents, max_steps=1).run_dir
    assert Seen.by(run_dir).complete
    zero(run_dir / "seen" / "0.npy", 16)
    assert not Seen.by(run_dir).complete


def test_importing_again_mends_damaged_weights(tmp_path, exported):
    path = xihe.import_model(model_path=exported, save_dir=tmp_path)
    whole = path.read_bytes()
    zero(path, 64)
    assert xihe.import_model(model_path=exported, save_dir=tmp_path).read_bytes() == whole


def test_a_zeroed_peft_adapter_is_noticed(tmp_path, exported, chats):
    folder = xihe.peft_sft(chats, model_path=exported, save_dir=tmp_path, max_steps=1, device="cpu").path
    zero(folder / "adapter_model.safetensors", 2048)
    for use in (xihe.load, xihe.import_model):
        with pytest.raises(UserError, match="are damaged"):
            use(save_dir=tmp_path, model_path=folder)


@pytest.mark.parametrize("mishap", [lambda path: zero(path, 4096), lambda path: path.unlink()], ids=["zeroed", "lost"])
def test_the_trainers_optimizer_state_is_checked(tmp_path, exported, chats, monkeypatch, mishap):
    flags = {"model_path": exported, "save_dir": tmp_path, "max_steps": 3, "device": "cpu"}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(trainer._RunCallback, "on_step_end", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        xihe.peft_sft(chats, **flags)
    mishap(*tmp_path.glob("runs/*/checkpoint-1/optimizer.pt"))
    with pytest.raises(UserError, match=r"optimizer\.pt is missing or damaged"):
        xihe.peft_sft(chats, **flags)
