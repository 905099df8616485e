import importlib
import shlex
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import numpy_gpt
from gpt_from_scratch import generate, sample, score
from gpt_from_scratch.backend import choose_backend
from gpt_from_scratch.generate import sample_token
from gpt_from_scratch.tokenizer import Tokenizer
from tests.support import CHATS, REPO, run
from xihe.base import cli
from xihe.base.errors import UserError
from xihe.base.flags import parse

REQUIRED_FLAGS = {
    "filter_dataset": "--data-path a b --output-path c",
    "build_curriculum": "--data-path a b --output-path c",
    "build_math_drill": "--output-path c",
    "prepare_data": "--data-path a b --output-path c",
    "train": "--data-dir a --checkpoint-dir c",
    "sample": "--checkpoint c --prompt a",
    "score": "--checkpoint c --data-path a b",
}


def options_of(command):
    return importlib.import_module(f"gpt_from_scratch.{command}").Options


def ask(folder, prompt, **flags):
    sample.main(sample.Options(checkpoint=folder / "best.npz", prompt=prompt, device="cpu", **flags))


def test_a_trained_model_answers_and_stops(memorised, chats, capsys):
    options = score.Options(checkpoint=memorised / "best.npz", data_path=[chats], device="cpu")
    score.main(options)
    assert capsys.readouterr().out == "8 of 8 exactly right (100.0%); 8 stopped at <eos>\n"
    options.max_new_tokens = 2  # enough for "2" and its <eos>
    score.main(options)
    assert capsys.readouterr().out.endswith("1 of 8 exactly right (12.5%); 1 stopped at <eos>\n")


def test_sampling_says_when_it_cuts_an_answer(memorised, capsys):
    ask(memorised, "用户：你是谁？\n助手：", data_dir=memorised, max_new_tokens=2)
    assert capsys.readouterr() == ("我是\n", "Cut off at --max-new-tokens 2\n")


def test_generation_continues_past_the_context(memorised, capsys, monkeypatch):
    monkeypatch.setattr(generate, "EOS", -1)  # so that it never stops
    monkeypatch.setattr(Tokenizer, "decode", lambda _, ids: str(len(ids)))
    ask(memorised, "你" * 60, max_new_tokens=100)
    out, err = capsys.readouterr()
    assert out == "100\n" and "reads only the last 48" in err


def test_another_tokenizer_is_refused(memorised, prepare):
    with pytest.raises(UserError, match="a different tokenizer"):
        ask(memorised, "你是谁？", data_dir=prepare(CHATS[:2]))


def test_temperature_and_top_k():
    logits, rng = np.log([9, 9, 9, 1, 2, 4]), np.random.default_rng(0)
    picks = [sample_token(logits, 0.5, 2, rng) for _ in range(2000)]
    assert set(picks) == {4, 5} and picks.count(5) / 2000 == pytest.approx(16 / 20, abs=0.03)


def test_a_cupy_that_allocates_but_cannot_compute_is_not_chosen(monkeypatch, capsys):
    class Unusable:
        def __matmul__(self, other):
            raise OSError("libcublas.so.12: cannot open shared object file")

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ones=lambda *_, **__: Unusable()))
    assert choose_backend("auto") is np
    assert "libcublas" in capsys.readouterr().err


def test_cuda_without_cupy_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setenv("CUPY_TF32", "0")
    assert choose_backend("auto") is np
    with pytest.raises(UserError, match="--device cpu"):
        choose_backend("cuda")


def test_the_whole_pipeline_imports_numpy_and_nothing_else(tmp_path, chats):
    program = """if True:
        import importlib, sys
        before = set(sys.modules)
        from xihe.base.flags import parse
        for line in sys.stdin:
            name, *flags = line.split()
            command = importlib.import_module(f"gpt_from_scratch.{name}")
            command.main(parse(command.Options, flags))
        new = {name.partition(".")[0] for name in sys.modules.keys() - before if hasattr(sys.modules[name], "__file__")}
        print("torch" in sys.modules, sorted(name for name in new - sys.stdlib_module_names if name[0] != "_"))
    """
    (tmp_path / "chats.jsonl").symlink_to(chats)
    pipeline = """filter_dataset --data-path chats.jsonl --output-path clean.jsonl
        build_math_drill --output-path drill.jsonl --max-number 9
        build_curriculum --data-path clean.jsonl --output-path mix.jsonl --max-general 9 --max-topic 9 --seed-repeat 2
        prepare_data --data-path mix.jsonl drill.jsonl --output-path data --max-docs 900 --vocab-size 8000 --seq-len 32
        train --data-dir data --checkpoint-dir run --steps 2 --d-model 12 --n-layers 1 --device cpu
        score --checkpoint run/best.npz --data-path drill_held_back.jsonl --max-new-tokens 2 --device cpu
        sample --checkpoint run/best.npz --prompt 你好 --max-new-tokens 2 --temperature 0.35 --top-k 12 --device cpu"""
    result = run([sys.executable, "-X", "utf8", "-c", program], cwd=tmp_path, stdin=pipeline)
    assert result.stdout.splitlines()[-1] == "False ['gpt_from_scratch', 'numpy', 'xihe']"


def test_a_mistake_gives_a_short_message_and_writes_nothing(tmp_path):
    command = [sys.executable, "-m", "gpt_from_scratch.train", "--data-dir", "nowhere", "--checkpoint-dir", "run"]
    result = run(command, cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert "no such file" in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("command", "old_flags"),
    [
        ("filter_dataset", "--input a b --output c"),
        ("build_curriculum", "--input a --input b --output c"),
        ("build_math_drill", "--output c"),
        ("prepare_data", "--input a b --out-dir c"),
        ("prepare_data", "--input a b --out_dir c"),
        ("score", "--checkpoint c --input a b"),
    ],
)
def test_the_released_flag_names_still_work(command, old_flags):
    assert parse(options_of(command), old_flags.split()) == parse(options_of(command), REQUIRED_FLAGS[command].split())


def test_a_flag_and_its_alias_may_not_disagree():
    with pytest.raises(UserError, match="--out-dir is another name for --output-path"):
        parse(options_of("prepare_data"), ["--data-path", "a", "--output-path", "b", "--out-dir", "c"])


def test_only_the_commands_that_run_the_model_tune_the_allocator(monkeypatch):
    tuned = []
    commands = {name: (options_of(name), flags) for name, flags in REQUIRED_FLAGS.items()}
    monkeypatch.setattr(cli, "_use_utf8", lambda: None)  # it would reconfigure pytest's streams
    for name, (options_type, flags) in (commands | {"benchmark": (numpy_gpt.Options, "")}).items():
        monkeypatch.setattr(cli, "keep_freed_memory", lambda name=name: tuned.append(name))
        monkeypatch.setattr(sys, "argv", [name, *flags.split()])
        cli.run(repr, options_type)
    assert tuned == ["train", "sample", "score", "benchmark"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_with_128_plus_its_number(memorised, tmp_path, number):
    program = f"""if True:
        import runpy, signal
        from gpt_from_scratch import optim
        optim.train_step = lambda *_: signal.raise_signal({int(number)}) or 0.0
        runpy.run_module("gpt_from_scratch.train", run_name="__main__", alter_sys=True)
    """
    flags = ["--data-dir", str(memorised), "--checkpoint-dir", "run", "--d-model", "6", "--device", "cpu"]
    result = run([sys.executable, "-c", program, *flags], cwd=tmp_path, check=False)
    assert result.returncode == 128 + number and (tmp_path / "run" / "latest.npz").exists()
    assert result.stderr.splitlines()[-1].startswith("Interrupted. Saved step 1 to ")


def test_every_command_in_the_manual_parses():
    start, parsed = "python -m gpt_from_scratch.", set()
    for line in (REPO / "docs" / "numpy-gpt.md").read_text(encoding="utf-8").splitlines():
        if line.startswith(start):
            name, *flags = shlex.split(line.removeprefix(start), comments=True)
            parse(options_of(name), flags)
            parsed.add(name)
    assert parsed == set(REQUIRED_FLAGS)
