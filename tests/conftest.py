import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import convert_model
import full_sft
import pretrain
from tests.support import CHATS, TINY, chat_rows, document_rows, write_rows
from xihe.data.tokenizer import Tokenizer

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Private caches, and one thread here and in subprocesses, so that their sums round alike."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XIHE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.load()


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("XIHE_TEST_DATA"):
        pytest.skip("XIHE_TEST_DATA is not set")
    return Path(os.environ["XIHE_TEST_DATA"])


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "documents.jsonl", document_rows(24))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", chat_rows(CHATS))


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, documents, chats, own_environment):
    """An Instruct checkpoint that knows CHATS by heart. Tests must not write to its folder."""
    common = {"save_dir": tmp_path_factory.mktemp("tuned"), "max_seq_len": 96, "device": "cpu"}
    plain = {"embedding_init": "random", "length_ramp": False, "learning_rate": 1e-3, "embedding_lr_scale": 15}
    base = pretrain.main(pretrain.Options(data_path=[documents], max_steps=2, **TINY, **plain, **common)).target
    full_sft.main(full_sft.Options(data_path=[chats], max_steps=150, learning_rate=5e-3, **common))
    return base.as_role("Instruct")


@pytest.fixture(scope="session")
def exported(tmp_path_factory, tuned):
    folder = tmp_path_factory.mktemp("exported") / "Tuned-HF"
    convert_model.main(convert_model.Options(save_dir=tuned.save_dir, output_path=folder))
    return folder


@pytest.fixture(scope="session")
def browser():
    """Headless Chromium, through Playwright."""
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
