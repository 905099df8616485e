import re
import signal

import pytest
import torch

import quickstart
from tests.support import chat_rows, write_rows
from xihe.base.interrupts import Interrupted
from xihe.data.records import as_messages
from xihe.training.run import Run


def test_the_built_in_run_learns_most_unseen_phrasings(tmp_path, capsys):
    quickstart.main(quickstart.Options(save_dir=tmp_path))
    output = capsys.readouterr().out
    right, asked = map(int, re.search(r"Score: (\d+) of (\d+)", output).groups())
    assert right >= 0.95 * asked
    later_right, later = map(int, re.search(r"first question: (\d+) of (\d+)", output).groups())
    assert later > 250 and later_right >= 0.95 * later
    assert ("[wrong]" in output) == (right < asked)
    assert (tmp_path / "Xihe-1M-Instruct-HF" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("kinds", "role", "shown"),
    [
        (["documents"], "Base", "->"),
        (["chats"], "Instruct", "too few to hold any out"),
        (["documents", "many"], "Instruct", "of 4 (0%) exactly right, on chats that were never trained on"),
    ],
)
def test_it_runs_on_the_users_own_files(tmp_path, documents, chats, capsys, kinds, role, shown):
    many = write_rows(tmp_path / "many.jsonl", chat_rows([(f"q{n}", f"a{n}") for n in range(40)]))
    files = {"documents": documents, "chats": chats, "many": many}
    quickstart.main(quickstart.Options(save_dir=tmp_path, data_path=[files[kind] for kind in kinds], max_steps=2))
    output = capsys.readouterr().out
    assert shown in output and f"--role {role}" in output
    assert (tmp_path / f"Xihe-1M-{role}-HF" / "model.safetensors").exists()


def test_it_goes_from_a_folder_of_documents_and_a_table_to_a_chat_model(tmp_path, capsys):
    (folder := tmp_path / "mine").mkdir()
    (folder / "page.html").write_text("<p>The Nile flows north into the Mediterranean Sea.</p>")
    (folder / "faq.csv").write_text("question,answer\nWhich way does the Nile flow?,North.\n")
    quickstart.main(quickstart.Options(save_dir=tmp_path / "out", data_path=[str(folder)], max_steps=2))
    output = capsys.readouterr().out
    assert "1 read, 0 skipped" in output and "Which way does the Nile flow?" in output


def test_later_turns_of_the_users_chats_are_scored_and_the_text_beside_them_is_read(tmp_path, capsys):
    (folder := tmp_path / "mine").mkdir()
    (folder / "notes.txt").write_text("The Nile flows north.")
    write_rows(folder / "chats.jsonl", [{"messages": as_messages("One?", "Yes.") + as_messages("Two?", "No.")}])
    quickstart.main(quickstart.Options(save_dir=tmp_path / "out", data_path=[str(folder)], max_steps=2))
    output, said = capsys.readouterr()
    assert re.search(r"\] Two\?\n(.*\n    expected:|    ->) No\.\n", output) and re.search(
        r"first question: . of 1 ", output
    )
    assert "passing over" not in said and not (tmp_path / "out" / "data" / "chats_as_documents.jsonl").exists()


@pytest.mark.parametrize(("update", "role"), [(2, "Base"), (5, "Instruct")])
def test_the_same_command_resumes_and_another_starts_over(tmp_path, chats, monkeypatch, capsys, update, role):
    def train(name, seed=0):
        model = quickstart.main(quickstart.Options(save_dir=tmp_path / name, data_path=[chats], max_steps=6, seed=seed))
        return model.module.state_dict()

    def interrupt():
        advance, updates = Run.advance, iter(range(1, 99))

        def advance_then_signal(run, stats):
            advance(run, stats)
            if next(updates) == update:
                signal.raise_signal(signal.SIGINT)

        with monkeypatch.context() as patch, pytest.raises(Interrupted, match="the same command resumes"):
            patch.setattr(Run, "advance", advance_then_signal)
            train("stopped")
        capsys.readouterr()

    monkeypatch.setattr("xihe.convert_model", lambda **_: None)
    interrupt()
    resumed = train("stopped")
    said = capsys.readouterr().err
    assert f"Resuming Xihe-1M-{role} after step 2" in said and ("Pretraining" in said) == (role == "Base")
    torch.testing.assert_close(resumed, train("whole"), rtol=0, atol=0)
    interrupt()
    train("stopped", seed=1)
    assert "Resuming" not in capsys.readouterr().err
