import re

import pytest

import quickstart
from tests.support import chat_rows, write_rows


def test_the_built_in_run_learns_most_unseen_phrasings(tmp_path, capsys):
    quickstart.main(quickstart.Options(save_dir=tmp_path))
    output = capsys.readouterr().out
    right, asked = map(int, re.search(r"Score: (\d+) of (\d+)", output).groups())
    assert right >= 0.8 * asked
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
