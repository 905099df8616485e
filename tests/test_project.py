"""The rules of the layout, and the commands as a user types them."""

import ast
import importlib
import math
import shlex
import sys
import tomllib

import pytest

from tests.support import REPO, run, script, write_rows
from xihe.adapters import METHODS
from xihe.base.errors import UserError
from xihe.base.flags import parse
from xihe.scripts import COMMANDS
from xihe.store.runs import read_metrics

PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text(encoding="utf-8"))
NOT_REQUIRED = ("trackers", "test", "lint", "easyocr")  # easyocr's torchvision could replace the user's torch
ROOT_MODULES = {path.stem for path in REPO.glob("*.py")} - {"make_smoke_data"}


# Each imports only those before it. The root scripts stand last, and do not import one another.
LAYERS = [
    *("base", "data", "model", "dataset", "adapters", "store", "inference", "scoring", "training", "objectives"),
    *("evaluation", "serving", "documents", "synthesis", "starter", "convert", "hf", "api", "scripts", "__main__"),
]


def imports(path):
    """The full names of all that a file imports, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level or path.name == "modeling_xihe.py"  # which is only ever imported from an export
            names |= {f"{node.module}.{alias.name}" for alias in node.names if not node.level}
    return names


def layer_of(name):
    """Of a name in the package. What xihe/__init__.py hands out lazily counts as the API."""
    part = name.split(".")[1]
    return "base" if part in ("ROOT", "__version__") else part if part in LAYERS else "api"


def test_each_layer_imports_only_those_before_it():
    files = {path: path.relative_to(REPO).parts[1].removesuffix(".py") for path in (REPO / "xihe").rglob("*.py")}
    files |= {REPO / "model.py": "model", REPO / "dataset.py": "dataset"}
    del files[REPO / "xihe" / "__init__.py"]
    assert set(files.values()) == set(LAYERS)
    for path, layer in files.items():
        assert "xihe" not in imports(path), path  # which would reach any layer
        ours = {name for name in imports(path) if name.startswith("xihe.")}
        assert not {name for name in ours if LAYERS.index(layer_of(name)) > LAYERS.index(layer)}, path


def test_the_model_needs_only_torch_and_no_root_file_is_imported_by_its_bare_name():
    """A bare `import model` would find a user's own model.py, or give each class a second identity."""
    tops = {path: {name.partition(".")[0] for name in imports(path)} for path in REPO.glob("*.py")}
    tops |= {path: {name.partition(".")[0] for name in imports(path)} for path in (REPO / "xihe").rglob("*.py")}
    assert tops[REPO / "model.py"] - sys.stdlib_module_names == {"torch"}
    assert not [path for path, names in tops.items() if names & ROOT_MODULES]


def test_every_script_is_listed_and_packaged():
    assert {*COMMANDS, "model", "dataset"} == ROOT_MODULES
    packaged = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    wanted = {name: f"xihe/{name}" for name in ("model", "model.py", "dataset.py")}
    assert packaged == wanted | {f"{name}.py": f"xihe/scripts/{name}.py" for name in COMMANDS}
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
            if (name := word.removesuffix(".py")) in COMMANDS and words[at - 1] != "--only":  # a benchmark's name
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


@pytest.mark.parametrize(
    ("command", "alias", "name"),
    [
        ("prepare_text", "input_dir", "data_path"),
        ("prepare_md_qa --base_url http://127.0.0.1/v1 --model m", "input_dir", "data_path"),
        ("prepare_hf", "dataset", "data_path"),
        ("quickstart", "data", "data_path"),
        ("convert_model", "transformers_path", "output_path"),
        ("train_tokenizer x", "output_dir", "output_path"),
        ("distill_generate x --teacher_path t", "out_path", "output_path"),
        ("distill_generate x --teacher_path t", "num_samples", "max_samples"),
        ("distillation x --teacher_name t", "student_name", "model_name"),
        ("gene --base_url http://127.0.0.1/v1 --model m", "max_tokens", "max_new_tokens"),
        ("peft_sft x --model_path m", "method", "peft_method"),
        *((f"{method}_sft x", f"{method}_name", "adapter_name") for method in METHODS),
    ],
)
def test_a_flags_other_spelling_means_the_same(command, alias, name):
    module, *flags = command.split()
    options, value = importlib.import_module(module).Options, "ia3" if alias == "method" else "7"
    assert parse(options, [*flags, f"--{alias}", value]) == parse(options, [*flags, f"--{name}", value])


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
