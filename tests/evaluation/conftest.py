import json

import pytest

import eval_model
from xihe.base.flags import parse


@pytest.fixture
def evaluate(capsys):
    """Run eval_model.py on a folder of models. Returns its JSON, or with --no-json its table."""

    def call(folder, *flags):
        capsys.readouterr()
        eval_model.main(parse(eval_model.Options, ["--json", *map(str, flags), f"--save_dir={folder}", "--device=cpu"]))
        out = capsys.readouterr().out
        return out if "--no-json" in flags else json.loads(out)

    return call
