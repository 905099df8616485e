"""Which of a folder's files are read."""

import sys

import pytest

from tests.support import run, script
from xihe.data.sources import find_files

DOCUMENT, CHAT = '{"text": "One."}', '{"question": "Q", "answer": "A"}'


@pytest.mark.parametrize(
    ("used", "passed_over"),
    [
        ({"a.txt": "Two.", "b.json": DOCUMENT, "c.md": "Three."}, {"README.md": "About", "LICENSE.txt": "MIT"}),
        ({"a.txt": "Two.", "b.txt": "Three."}, {"metadata.json": '{"name": "corpus", "version": 2}', "empty.txt": ""}),
        ({"a.json": CHAT, "b.txt": "question\tanswer\nQ\tA\n"}, {"notes.txt": "Prose cannot be mixed with chats."}),
        ({"train.json": f"[{CHAT}]"}, {"dataset_info.json": '{"messages": {"file_name": "train.json"}}'}),
        ({"train.jsonl": CHAT}, {"state.json": '{"version": 2}'}),
        ({"a.json": CHAT, "bad.json": '{"Question": "Q", "Answer": ""}', "cut.json": CHAT[:-1]}, {}),
    ],
    ids=["documents", "metadata", "chats", "LLaMA-Factory", "metadata beside chats", "bad rows are not metadata"],
)
def test_text_files_count_beside_rows_of_their_own_kind(tmp_path, capsys, used, passed_over):
    for name, content in (used | passed_over).items():
        (tmp_path / name).write_text(content)
    assert [path.name for path in find_files([str(tmp_path)])] == list(used)
    said = capsys.readouterr().err
    assert all(name in said for name in passed_over)


@pytest.mark.skipif(sys.platform == "win32", reason="ulimit")
def test_a_folder_trains_with_more_files_than_may_be_open(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(400):
        (tmp_path / "data" / f"{number}.txt").write_text(f"Document {number}.")
    flags = "data --hidden_size 32 --num_hidden_layers 1 --num_attention_heads 2 --batch_size 100 --epochs 1"
    command = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *script("pretrain.py", *flags.split())]
    said = run(command, cwd=tmp_path).stderr
    assert "400 rows -> 400 text samples" in said and "step 4/4" in said
    assert len(said.splitlines()) < 30
