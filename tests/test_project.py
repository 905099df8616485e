"""The rules of the layout, and the commands as a user types them."""

import ast
import importlib
import math
import shlex
import sys
import tomllib

import pytest

from tests.support import REPO, run, script, write_rows
from xihe.__main__ import COMMANDS
from xihe.cli import parse
from xihe.errors import UserError
from xihe.training.report import read_metrics

PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text(encoding="utf-8"))
NOT_REQUIRED = ("trackers", "test", "lint", "easyocr")  # easyocr's torchvision could replace the user's torch
ROOT_MODULES = {path.stem for path in REPO.glob("*.py")} - {"make_smoke_data"}


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def test_imports_point_one_way():
    assert imports(REPO / "model.py") - sys.stdlib_module_names == {"torch"}
    assert not imports(REPO / "dataset.py") & set(COMMANDS)
    assert not [path for path in (REPO / "xihe").rglob("*.py") if imports(path) & ROOT_MODULES]


def test_every_script_is_listed_and_packaged():
    assert {*COMMANDS, "model", "dataset"} == ROOT_MODULES
    packaged = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert packaged == {name: f"xihe/scripts/{name}" for name in ["model", *(f"{n}.py" for n in ROOT_MODULES)]}
    listing = [line.split(maxsplit=1) for line in run([sys.executable, "-m", "xihe"]).stdout.splitlines()[2:]]
    assert [name for name, _description in listing] == list(COMMANDS)


def test_requirements_are_the_packages_dependencies():
    lines = (REPO / "requirements.txt").read_text().splitlines()
    extras = PROJECT["project"]["optional-dependencies"]
    features = [names for extra, names in extras.items() if extra not in NOT_REQUIRED]
    wanted = {name for names in [PROJECT["project"]["dependencies"], *features] for name in names}
    wanted = {name for name in wanted if "xihe[" not in name} - {"transformers>=4.57"}  # an extra asks for more
    assert {line for line in lines if not line.startswith("#")} == wanted


def test_training_and_chat_never_import_transformers():
    program = "import sys, pretrain, cpt, full_sft, qlora_sft, chat, eval_model; print('transformers' in sys.modules)"
    assert run([sys.executable, "-c", program]).stdout == "False\n"


def test_every_command_in_the_docs_parses():
    pages = [*REPO.glob("README*.md"), *(REPO / "docs").glob("*.md")]
    lines = [line for page in pages for line in page.read_text(encoding="utf-8").splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith(("python ", "torchrun "))]
    parsed = set()
    for words in commands:
        for at, word in enumerate(words):
            if (name := word.removesuffix(".py")) in COMMANDS:
                parse(importlib.import_module(name).Options, words[at + 1 :])
                parsed.add(name)
                break
    assert parsed == set(COMMANDS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data_path is required"),
        ("x --batch_size 0", "--batch_size must be at least 1, not 0"),
        ("x --learning_rate nan", "finite"),
        ("x --epoch 2", "unrecognized arguments: --epoch"),
        ("x --schedule linear", "invalid choice"),
        ("x --val_ratio 0.1 --val_path y", "not both"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(UserError, match=message):
        parse(importlib.import_module("pretrain").Options, flags.split())


def test_a_mistake_gives_a_short_message_and_writes_nothing(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"text": "fine"}\n{"text": "cut')
    result = run([sys.executable, "-m", "xihe", "pretrain", "d.jsonl"], cwd=tmp_path, check=False, PYTHONSAFEPATH="1")
    assert (result.returncode, result.stdout) == (1, "")
    assert "error: d.jsonl, line 2: not valid JSON" in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()


def test_the_smallest_loop_from_text_to_chat(tmp_path):
    write_rows(tmp_path / "text.jsonl", [{"text": "河水向东流，月亮绕着地球转。"}] * 16)
    write_rows(
        tmp_path / "chat.jsonl", [{"conversations": [{"content": "月亮绕着什么转？"}, {"content": "地球。"}]}] * 16
    )
    common = "--save_dir ./out/smoke --epochs 1 --batch_size 2 --accumulation_steps 1 --max_seq_len 128"
    common += " --num_workers 0 --log_interval 1 --save_interval 8"
    shape = "--hidden_size 128 --num_hidden_layers 2 --num_attention_heads 2 --num_key_value_heads 1"
    for line in (
        f"pretrain.py {shape} --data_path ./text.jsonl {common}",
        f"full_sft.py --data_path ./chat.jsonl --init_from Base --save_as Instruct {common}",
        "chat.py --save_dir ./out/smoke --role Instruct --max_new_tokens 32 --seed 0",
    ):
        result = run(script(*line.split()), cwd=tmp_path, stdin="你好\n")
    assert result.stdout.strip()
    out = tmp_path / "out" / "smoke"
    assert {path.name for path in out.glob("*.*")} == {
        f"Xihe-1M-{name}" for name in ("config.json", "tokenizer.json", "Base.pth", "Instruct.pth")
    }
    for role in ("Base", "Instruct"):
        assert [math.isfinite(row["loss"]) for row in read_metrics(out / "runs" / f"Xihe-1M-{role}")] == [True] * 8
