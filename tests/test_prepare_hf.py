import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

import prepare_hf
from tests.support import write_rows
from xihe.base.errors import UserError
from xihe.data.records import as_messages
from xihe.dataset import load_data

ROWS = [
    {"Task": "Pad 7", "Extra": "", "Good": "007", "Bad": "7"},
    {"Task": "Nothing here", "Extra": "", "Good": " ", "Bad": "x"},
    {"Task": "Which region?", "Extra": "2020-01-01", "Good": "NA", "Bad": "3.10"},
]
CHAT = {"question_fields": "Task, extra", "answer_field": "Good"}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def save(path, rows=ROWS):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text("".join(",".join(cells) + "\n" for cells in [rows[0], *(row.values() for row in rows)]))
    else:
        write_rows(path, rows)
    return path


def prepare(dataset, **settings):
    options = prepare_hf.Options(data_path=str(dataset), **settings)
    prepare_hf.main(options)
    return [json.loads(line) for line in options.output_path.read_text(encoding="utf-8").splitlines()]


def contents(messages):
    return [message["content"] for message in messages]


@pytest.mark.parametrize("as_folder", [False, True], ids=["file", "folder"])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_fields_become_chats_with_their_values_as_typed(tmp_path, capsys, suffix, as_folder):
    save(tmp_path / "maker/set" / f"test.{suffix}", [ROWS[0] | {"Good": "from the other split"}])
    path = save(tmp_path / "maker/set" / f"train.{suffix}")
    rows = prepare("maker/set" if as_folder else path, **CHAT)
    assert [contents(row["conversations"]) for row in rows] == [["Pad 7", "007"], ["Which region?\n2020-01-01", "NA"]]
    assert "1 with an empty text" in capsys.readouterr().out


def test_a_csv_that_datasets_itself_streams_keeps_its_values_too(tmp_path, monkeypatch):
    save(tmp_path / "set" / "train.csv")
    monkeypatch.setattr("xihe.data.hub._is_local", lambda _: False)
    assert [row["conversations"][1]["content"] for row in prepare("set", **CHAT)] == ["007", "NA"]


def test_documents_and_pairs_come_out_ready_to_train(tmp_path, tokenizer):
    path = save(tmp_path / "rows.parquet")
    assert prepare(path, text_fields="Task,Extra")[2] == {"text": "Which region?\n2020-01-01"}
    rows = prepare(path, question_fields="Task", chosen_field="Good", rejected_field="Bad", system_field="Extra")
    assert [contents(rows[1][side]) for side in rows[1]] == [
        ["2020-01-01", "Which region?", end] for end in ("NA", "3.10")
    ]
    assert len(load_data(["data/sft_hf.jsonl"], tokenizer, 64, "pair")) == 2


def test_rows_in_a_known_layout_need_no_fields_and_an_earlier_output_is_kept(tmp_path):
    first = prepare(save(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "A"}]))
    assert contents(first[0]["conversations"]) == ["Q", "A"]
    prepare(save(tmp_path / "b.jsonl", [{"text": "other"}]))
    assert [json.loads(path.read_text()) for path in tmp_path.glob("data/.replaced/*/sft_hf.jsonl")] == first


def test_a_named_field_of_messages_without_roles_stays_messages(tmp_path):
    row = {side: [{"content": "Q"}, {"content": side}] for side in ("good", "bad")}
    (pair,) = prepare(save(tmp_path / "a.jsonl", [row]), chosen_field="good", rejected_field="bad")
    assert pair == {"chosen": as_messages("Q", "good"), "rejected": as_messages("Q", "bad")}


def test_a_marked_answer_stays_marked(tmp_path, tokenizer):
    question, answer = as_messages("Q", "wrong")
    prepare(save(tmp_path / "a.jsonl", [{"messages": [question, answer | {"loss": False}, *as_messages("Q", "A")]}]))
    tokens, is_target = load_data(["data/sft_hf.jsonl"], tokenizer, 64)[0]
    assert tokenizer.decode(tokens[is_target].tolist()) == "A" and "wrong" in tokenizer.decode(tokens.tolist())


def test_unused_fields_are_named_even_if_only_some_rows_are_taken(tmp_path, capsys):
    assert len(prepare(save(tmp_path / "a.jsonl"), max_samples=1, **CHAT)) == 1
    assert "a.jsonl: not using the field(s) bad\n" in capsys.readouterr().err


def test_max_samples_never_opens_the_later_shards(tmp_path):
    save(tmp_path / "set" / "train-00000-of-00002.parquet", ROWS[:1] * 2000)
    (tmp_path / "set" / "train-00001-of-00002.parquet").write_text("broken")
    assert len(prepare("set", max_samples=5, **CHAT)) == 5
    with pytest.raises(UserError, match="set cannot be read"):
        prepare("set", **CHAT)
    assert len((tmp_path / "data" / "sft_hf.jsonl").read_text().splitlines()) == 5


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_wrong_field_lists_the_real_ones(tmp_path, suffix):
    save(tmp_path / "set" / f"train.{suffix}")
    with pytest.raises(UserError, match=r"reply.*: Task, Extra, Good, Bad"):
        prepare("set", question_fields="Task", answer_field="reply")
    assert not [path for path in tmp_path.glob("data/*") if path.suffix != ".lock"]


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        ("set", {"split": "dev"}, "Choose with --split: train"),
        ("set", {"question_fields": "Task"}, "give --text_fields"),
        ("set", {}, "This row has: task, extra"),
        ("set/train.jsonl", {"output_path": "set/train.jsonl"}, "other than the input"),
        ("absent.csv", {}, "no such file"),
    ],
)
def test_mistakes_are_named(tmp_path, dataset, settings, message):
    save(tmp_path / "set" / "train.jsonl")
    with pytest.raises(UserError, match=message):
        prepare(
            dataset, **{key: tmp_path / value if key == "output_path" else value for key, value in settings.items()}
        )


@pytest.fixture
def shards(tmp_path):
    """5,100 rows, of which each hundredth is empty. Row groups and shards end between the places that are noted."""
    texts = [f"row {n}" * bool(n % 100) for n in range(5100)]
    (tmp_path / "set").mkdir()
    for at in range(3):
        table = pyarrow.table({"body": texts[at * 1700 : (at + 1) * 1700], "title": ["A"] * 1700})
        pyarrow.parquet.write_table(table, tmp_path / f"set/train-0000{at}-of-00003.parquet", row_group_size=300)
    return [{"text": text} for text in texts if text]


def stream(monkeypatch, breaks_after=None, error=ConnectionError, **settings):
    """The rows that were written, and how many were fetched."""
    real, fetched = datasets.IterableDataset.__iter__, []

    def rows(self):
        for row in real(self):
            if len(fetched) == breaks_after:
                raise error("the line is down")
            fetched.append(row)
            yield row

    with monkeypatch.context() as patch:
        patch.setattr(datasets.IterableDataset, "__iter__", rows)
        return prepare("set", **{"text_fields": "body"} | settings), len(fetched)


def test_a_stream_that_breaks_twice_goes_on_and_gives_each_row_once(tmp_path, shards, monkeypatch, capsys):
    with pytest.raises(UserError, match="the line is down"):
        stream(monkeypatch, 2500)
    assert "rows so far are kept" in capsys.readouterr().err and not (tmp_path / "data/sft_hf.jsonl").exists()
    with pytest.raises(KeyboardInterrupt):
        stream(monkeypatch, 2100, KeyboardInterrupt)
    assert stream(monkeypatch) == (shards, 1100)
    assert "Wrote 5,049 rows to data/sft_hf.jsonl; left out 51 with" in capsys.readouterr().out.replace("\\", "/")
    assert [path.name for path in tmp_path.glob("data/*") if path.suffix != ".lock"] == ["sft_hf.jsonl"]


@pytest.mark.parametrize("limit", [1980, 2500])
def test_a_broken_stream_may_be_finished_with_fewer_rows(shards, monkeypatch, limit):
    with pytest.raises(UserError):
        stream(monkeypatch, 2500)
    assert stream(monkeypatch, max_samples=limit)[0] == shards[:limit]


def test_unfinished_rows_are_neither_mixed_with_others_nor_dropped_unasked(tmp_path, shards, monkeypatch):
    with pytest.raises(UserError):
        stream(monkeypatch, 2500)
    for settings, message in [({"text_fields": "title"}, "other fields"), ({"max_samples": 9}, "1,980 rows are")]:
        with pytest.raises(UserError, match=message):
            stream(monkeypatch, **settings)
    pyarrow.parquet.write_table(
        pyarrow.table({"body": ["new"], "title": ["A"]}), tmp_path / "set/train-00000-of-00003.parquet"
    )
    with pytest.raises(UserError, match="has changed"):
        stream(monkeypatch)
    assert stream(monkeypatch, restart=True) == ([{"text": "new"}, *shards[1683:]], 3401)
