import shutil
import subprocess
import sys

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException

from tests.support import TINY, as_flags, assert_same_weights, column, record, run, script, train
from xihe.store.find import find_role
from xihe.training import loop


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_a_compiled_run_follows_the_plain_one(tmp_path, documents):
    plain = train(tmp_path / "a", documents, max_steps=6)
    compiled = train(tmp_path / "b", documents, max_steps=6, compile="on")
    assert (record(plain)["compiled"], record(compiled)["compiled"]) == (False, True)
    assert column(compiled, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)
    assert_same_weights(compiled, plain, tolerance=2e-5)


def test_a_missing_compiler_is_named(tmp_path, documents):
    command = script(
        "pretrain.py", documents, *as_flags(TINY | {"save_dir": tmp_path, "compile": "on", "device": "cpu"})
    )
    result = run(command, check=False, CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "inductor"))
    assert result.returncode == 1
    assert "needs a C++ compiler" in result.stderr and "Traceback" not in result.stderr


def test_a_long_run_under_a_gbk_locale_trains_without_the_compiler(tmp_path, documents):
    make = ["localedef", "-f", "GBK", "-i", "zh_CN", tmp_path / "zh_CN.GBK"]
    if not shutil.which("localedef") or subprocess.run(make, capture_output=True).returncode:
        pytest.skip("the sources of glibc's locales are not installed")
    program = (
        "import pretrain, xihe.training.loop as loop; loop.compiling_pays = lambda *_: True; "
        "pretrain.run(pretrain.main, pretrain.Options)"
    )
    flags = as_flags(TINY | {"save_dir": tmp_path / "out", "max_steps": 2, "device": "cpu"})
    locale = {"LOCPATH": str(tmp_path), "LC_ALL": "zh_CN.GBK", "PYTHONUTF8": "0"}
    result = run([sys.executable, "-c", program, documents, *flags], **locale)
    assert "Training without torch.compile" in result.stderr and "PYTHONUTF8" in result.stderr
    saved = record(find_role(tmp_path / "out", None, "Base"))
    assert (saved["status"], saved["compiled"]) == ("finished", False)


@pytest.mark.parametrize("where", ["forward", "backward", "validation"])
def test_a_failure_to_compile_at_any_point_leaves_the_plain_run(tmp_path, documents, monkeypatch, capsys, where):
    def compiler_for(name):
        def compile_graph(graph, inputs):
            if name == where and len(inputs) > 1:  # not on the toy, which has one
                raise TorchDynamoException(f"no kernel for {name}")
            return graph

        return compile_graph

    compilers = {"fw_compiler": "forward", "bw_compiler": "backward", "inference_compiler": "validation"}
    backend, compile = aot_autograd(**{key: compiler_for(name) for key, name in compilers.items()}), torch.compile
    plain = train(tmp_path / "a", documents, max_steps=4, val_ratio=0.2)
    monkeypatch.setattr(torch, "compile", lambda function, **settings: compile(function, backend=backend, **settings))
    monkeypatch.setattr(loop, "compiling_pays", lambda *_: True)
    torch.compiler.reset()
    found = train(tmp_path / "b", documents, max_steps=4, val_ratio=0.2)
    torch.compiler.reset()
    assert capsys.readouterr().err.count("Training without torch.compile") == 1
    assert record(found)["compiled"] == (where == "validation")
    assert_same_weights(found, plain, tolerance=2e-5)
