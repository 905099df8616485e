"""A damaged token cache is noticed, and made again."""

import pytest

from tests.support import document_rows, write_rows
from xihe.dataset import load_data

DAMAGE = {
    "partly zeroed": lambda data: (
        data[: len(data) // 4] + bytes(len(data) // 2) + data[len(data) // 4 + len(data) // 2 :]
    ),
    "all zeroed": lambda data: bytes(len(data)),
    "cut": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "removed": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_cached_file_changes_nothing(tmp_path, tokenizer, monkeypatch, capsys, damage):
    monkeypatch.setenv("XIHE_CACHE_DIR", str(tmp_path / "cache"))
    path = str(write_rows(tmp_path / "d.jsonl", document_rows(20)))

    def contents():
        data = load_data([path], tokenizer, 16)
        return [[part.tolist() for part in data[index]] for index in range(len(data))], data.hashes().tolist()

    right = contents()
    assert contents() == right and "damaged" not in capsys.readouterr().err
    files = sorted((tmp_path / "cache").glob("*/*"))
    assert len(files) == 6  # with the derived tables of samples and hashes
    for file in files:
        whole = file.read_bytes()
        file.unlink()
        if DAMAGE[damage]:
            file.write_bytes(DAMAGE[damage](whole))
        assert contents() == right, file.name
        assert file.read_bytes() == whole
        assert damage == "removed" or "damaged" in capsys.readouterr().err


def test_a_note_that_many_files_share_is_said_once(tmp_path, tokenizer, capsys):
    for number in range(12):
        (tmp_path / f"{number:02}.csv").write_text(f"Title\nquestion,answer\nQ,{number}\n")
    assert len(load_data([str(tmp_path)], tokenizer, 32)) == 12
    assert capsys.readouterr().err.count("00.csv and 11 more file(s): left out 1 row(s) above the header") == 1
