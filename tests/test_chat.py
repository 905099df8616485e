import io

import chat
import full_sft
from tests.support import chat_rows, interrupted, run, script, train, write_rows


def options(checkpoint, **settings):
    return chat.Options(save_dir=checkpoint.save_dir, decode_strategy="greedy", **settings)


def test_piped_lines_are_turns_and_stdout_holds_the_answers_alone(tuned, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("你是谁？\r\n\n/clear\n1+1=?\n/exit\nnever asked\n"))
    chat.main(options(tuned))
    assert capsys.readouterr().out == "我是羲和。\n2\n"


def test_a_base_model_continues_text(tuned, capsys):
    chat.main(options(tuned, role="Base", prompt="水", max_new_tokens=2))
    assert "text continuation, 96 tokens" in capsys.readouterr().err


def test_a_looping_model_stops_at_the_limit_and_a_penalty_breaks_the_loop(tmp_path, documents, capsys):
    base = train(tmp_path, documents, max_steps=1)
    looping = write_rows(tmp_path / "loop.jsonl", chat_rows([("go", "12" * 100)] * 5 + [("go", "1212 done")]))
    full_sft.main(
        full_sft.Options(save_dir=tmp_path, data_path=[looping], max_seq_len=40, epochs=60, learning_rate=5e-3)
    )
    capsys.readouterr()
    chat.main(options(base, prompt="go", max_new_tokens=10))
    output = capsys.readouterr()
    assert output.out == "1212121212\n"
    assert "limit of 10 tokens: --max_new_tokens" in output.err
    chat.main(options(base, prompt="go", max_new_tokens=10, repetition_penalty=3))
    assert capsys.readouterr().out != output.out
    chat.main(options(base, prompt="go"))
    assert "the context of 40 is full" in capsys.readouterr().err


def test_chinese_text_and_paths_work_in_an_ascii_locale(tuned, tmp_path):
    (tmp_path / "模型").symlink_to(tuned.save_dir)
    command = script("chat.py", "--save_dir", tmp_path / "模型", "--temperature", 0, "--prompt", "你是谁？")
    assert run(command, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0").stdout == "我是羲和。\n"


def test_weights_of_an_interrupted_run_are_called_so(tmp_path, documents, capsys):
    with interrupted(2):
        train(tmp_path, documents)
    for unfinished in (True, False):
        chat.main(chat.Options(save_dir=tmp_path, prompt="a", max_new_tokens=1))
        assert ("has not finished" in capsys.readouterr().err) == unfinished
        train(tmp_path, documents)
