import numpy as np
import pytest

from gpt_from_scratch import prepare_data, train
from gpt_from_scratch.model import GPT, Config, init_params
from tests.support import CHATS, chat_rows, write_rows


@pytest.fixture
def model():
    """In float64, with every weight far from its start, where a wrong gradient could hide behind a 0 or a 1."""
    config, rng = Config(vocab_size=11, seq_len=16, d_model=6, n_layers=2, n_heads=2), np.random.default_rng(0)
    return GPT(
        config, {name: value + rng.normal(0, 0.4, value.shape) for name, value in init_params(config, 0).items()}
    )


@pytest.fixture
def prepare(tmp_path):
    def prepare(pairs, name="data", **flags):
        source = write_rows(tmp_path / f"{name}.jsonl", chat_rows(pairs))
        prepare_data.main(prepare_data.Options(data_path=[source], output_path=tmp_path / name, **flags))
        return tmp_path / name

    return prepare


@pytest.fixture(scope="session")
def memorised(tmp_path_factory, chats):
    """A folder with prepared data and a best.npz that has memorised CHATS. Tests must not write to it."""
    folder = tmp_path_factory.mktemp("memorised")
    prepare_data.main(prepare_data.Options(data_path=[chats], output_path=folder, val_frac=0, assistant_loss_only=True))
    shape = {"seq_len": 48, "d_model": 32, "n_layers": 2, "n_heads": 2, "batch_size": len(CHATS)}
    train.main(train.Options(data_dir=folder, checkpoint_dir=folder, steps=250, lr=1e-2, device="cpu", **shape))
    return folder
