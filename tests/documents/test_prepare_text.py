import json
import signal
import sys
import tracemalloc

import docx
import pytest

import prepare_text
from tests.support import run, script, write_rows
from xihe.base.errors import UserError
from xihe.documents import corpus, formats
from xihe.documents.workers import map_in_processes

RIVER = "黄河发源于青藏高原，流经九个省区之后注入渤海。"
MOON = "The moon goes round the earth once a month."


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def prepare(inputs, output, **settings):
    prepare_text.main(prepare_text.Options(data_path=list(map(str, inputs)), output_path=output, **settings))


def test_the_tutorials_command(tmp_path, tokenizer):
    files = {"a.txt": RIVER, "b.pdf": "broken", "copy.md": RIVER, "short.txt": "短", "天文/月.HTML": f"<p>{MOON}"}
    fill(tmp_path / "raw_data/knowledge", files | {"~$lock.docx": "x", ".git/notes.txt": MOON * 2, "z.csv": "1,2"})
    flags = "--input_dir ./raw_data/knowledge --output_path ./data/pretrain_custom.jsonl --chunk_size 512 --min_len 20"
    result = run(script("prepare_text.py", *flags.split()), cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert rows_of(tmp_path / "data/pretrain_custom.jsonl") == [
        {"text": RIVER, "source": "a.txt"},
        {"text": MOON, "source": "天文/月.HTML"},
    ]
    tokens = len(tokenizer.encode(RIVER)) + len(tokenizer.encode(MOON))
    for fact in ("4 read, 2 skipped", "1 too short, 1 exact duplicates", f"2 chunks, {tokens} tokens"):
        assert fact in result.stdout
    assert all(line in result.stderr for line in ("Skipped b.pdf: it is damaged", "Skipped z.csv", "Dropped short.txt"))
    assert " torch\n" not in result.stderr and " tokenizers\n" in result.stderr


def test_it_replaces_its_own_output_and_never_reads_it(tmp_path, capsys):
    fill(tmp_path, {"a.txt": RIVER})
    output = tmp_path / "out.jsonl"
    write_rows(output, [{"text": MOON, "source": "old.pdf"}])
    prepare([tmp_path, tmp_path / "a.txt"], output)
    assert rows_of(output) == [{"text": RIVER, "source": "a.txt"}]
    printed = capsys.readouterr()
    assert "1 read, 0 skipped" in printed.out and "Moved the earlier" in printed.err
    assert [rows_of(kept) for kept in tmp_path.glob(".replaced/*/*")] == [[{"text": MOON, "source": "old.pdf"}]]


@pytest.mark.parametrize(("name", "message"), [("a.txt", "must name a .jsonl"), ("mine.jsonl", "did not write")])
def test_other_files_are_not_overwritten(tmp_path, name, message):
    files = {"a.txt": RIVER, "mine.jsonl": '{"text": "mine", "source": "wiki"}\n'}
    fill(tmp_path, files)
    with pytest.raises(UserError, match=message):
        prepare([tmp_path], tmp_path / name)
    assert (tmp_path / name).read_text(encoding="utf-8") == files[name]


@pytest.mark.parametrize(("name", "message"), [(".", "no usable text"), ("absent", "no such file")])
def test_without_text_nothing_is_written(tmp_path, name, message):
    fill(tmp_path, {"a.csv": "1,2"})
    with pytest.raises(UserError, match=message):
        prepare([tmp_path / name], tmp_path / "data" / "out.jsonl")
    assert not (tmp_path / "data").exists()


def test_a_missing_library_is_not_a_broken_file(tmp_path):
    fill(tmp_path, {"in/a.docx": "x", "site/sitecustomize.py": "import sys; sys.modules['lxml'] = None"})
    result = run(script("prepare_text.py", "in"), cwd=tmp_path, check=False, PYTHONPATH=str(tmp_path / "site"))
    assert result.returncode == 1
    message, _, packages = result.stderr.partition(" python -m pip install ")
    assert message == "error: this needs lxml. Install it with:"
    assert {"lxml", "pypdf"} <= set(packages.split()) and "easyocr" not in packages


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_job_that_kills_its_worker_loses_no_other():
    jobs = [f"{n} + 1" for n in range(40)]
    jobs[3] = f"__import__('signal').raise_signal({signal.SIGKILL:d})"
    assert list(map_in_processes(eval, jobs, workers=2)) == [None if n == 3 else n + 1 for n in range(40)]


POLICY = (
    "This policy applies to all permanent staff. Requests go through the staff portal to the line manager, who replies "
    "within five working days. Unused leave may be carried over to the next calendar year. Staff who fall ill during "
    "their leave should tell their manager at once, and send a note from a doctor when they come back to work. Any "
    "question about these rules, or about what is left of an allowance, goes to the personnel office on the top floor."
)
POLICIES = {"1.txt": POLICY, "2.txt": POLICY.replace("may", "may not"), "3.txt": POLICY.replace("five", "ten")}


@pytest.mark.parametrize("settings", [{}, {"keep_near_duplicates": True}])
def test_only_exact_duplicates_go_by_default(tmp_path, settings):
    fill(tmp_path / "in", POLICIES | {"4.txt": POLICY})
    prepare([tmp_path / "in"], tmp_path / "out.jsonl", **settings)
    assert {row["source"]: row["text"] for row in rows_of(tmp_path / "out.jsonl")} == POLICIES


@pytest.mark.parametrize("settings", [{"drop_near_duplicates": True}, {"keep_near_duplicates": False}])
def test_near_duplicates_go_when_asked_and_are_listed(tmp_path, capsys, settings):
    fill(tmp_path / "in", POLICIES)
    prepare([tmp_path / "in"], tmp_path / "out.jsonl", **settings)
    assert rows_of(tmp_path / "out.jsonl") == [{"text": POLICY, "source": "1.txt"}]
    printed = capsys.readouterr()
    second, third = (line for line in printed.err.splitlines() if "near duplicate of 1.txt" in line)
    assert "2.txt" in second and "'may be' -> 'may not be'" in second
    assert "3.txt" in third and "'within five working' -> 'within ten working'" in third
    assert "2 near duplicates" in printed.out


def test_near_duplicates_cannot_be_both_kept_and_dropped():
    with pytest.raises(UserError, match="not both"):
        corpus.DocumentOptions(drop_near_duplicates=True, keep_near_duplicates=True)


def test_a_long_file_keeps_every_line_and_a_damaged_one_gives_none(tmp_path, capsys):
    lines = [f"{'    ' * (n % 4)}值{n} = f(x)" for n in range(70_000)]
    fill(tmp_path / "in", {"a.md": "\n".join(lines)})
    (tmp_path / "in/b.txt").write_bytes("\n".join(reversed(lines)).encode() + b"\xff.")
    prepare([tmp_path / "in"], tmp_path / "out.jsonl")
    assert [line for row in rows_of(tmp_path / "out.jsonl") for line in row["text"].split("\n")] == lines
    assert "Skipped b.txt" in capsys.readouterr().err


def test_a_scratch_file_that_cannot_be_written_is_no_fault_of_the_document(tmp_path):
    fill(tmp_path, {"a.txt": f"{MOON}\n" * 5000})
    with pytest.raises(UserError, match="temporary file"):
        formats.read_document(tmp_path / "a.txt", "rapidocr", tmp_path / "absent" / "rest")


def long_document(path, paragraphs):
    texts = (f"{n}. {POLICY * 2}" for n in range(paragraphs))
    if path.suffix == ".docx":
        document = docx.Document()
        for text in texts:
            document.add_paragraph(text)
        document.save(path)
    else:
        path.write_text("".join(f"<p>{text}</p>\n" for text in texts), encoding="utf-8")
    return path


@pytest.mark.parametrize("suffix", [".txt", ".html", ".docx"])
def test_memory_does_not_grow_with_a_file(tmp_path, monkeypatch, suffix):
    """The reader runs in this process here, so that its memory counts too."""
    monkeypatch.setattr(corpus, "map_in_processes", lambda work, jobs, _: (work(job) for job in jobs))
    peaks = []
    for paragraphs in (10, 1300, 2400):  # the first loads the libraries, and the last is 1 MB more than the second
        path = long_document(tmp_path / f"a{suffix}", paragraphs)
        tracemalloc.start()
        chunks = sum(1 for _ in corpus.read_chunks([path], corpus.DocumentOptions()))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert chunks >= paragraphs
    assert peaks[2] - peaks[1] < 300_000
