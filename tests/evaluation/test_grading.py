"""Scored answers: which measures apply, what they come to, and how they are shown."""

import json
import re

import pytest
from scipy.stats import binomtest

import xihe
from tests.support import CHATS, write_rows
from xihe.evaluation.grading import Grader

NUMERIC = ["number_match", "exact_match", "f1"]
NOT_NUMBERS = ["2024-03-15", "10:30", "2024年3月5日", "3/15/2024", "3,5", "1, 2, 3", "1 1/2", "555-0100", "192.168.0.1"]


@pytest.mark.parametrize(
    ("references", "names", "verdict", "has_labels"),
    [
        (["top_10", "top_5"] * 3, ["exact_match", "f1"], "exact_match", True),
        (
            ["$1,200", "-3.5", "3 x 2\n#### 6", "She has 2 + 2 of them, so in all it is 4 apples."],
            NUMERIC,
            "number_match",
            False,
        ),
        (["5 kg", "3万", "iPhone 15"], NUMERIC, "exact_match", False),
        *(([one], ["exact_match", "f1"], "exact_match", False) for one in NOT_NUMBERS),
        (["{}", '{"a": 1}', "{}", "{}"], ["json_match", "exact_match"], "json_match", False),
        (["1. Boil the water first, and then add the rice and wait a while."], ["exact_match", "f1"], None, False),
    ],
)
def test_the_references_decide_which_measures_apply(references, names, verdict, has_labels):
    grader = Grader(references)
    assert (grader.names, grader.verdict, grader.has_labels) == (names, verdict, has_labels)


def test_a_field_is_scored_on_the_rows_where_either_side_has_it():
    rows = [('{"to": "A"}', '{"to": "A"}'), ('{"to": "B", "day": 1}', '{"to": "A"}'), ("{}", "{}")]
    grader = Grader([reference for _, reference in rows])
    scores = grader.summarize([{"answer": answer} | grader.grade(answer, reference) for answer, reference in rows])
    assert scores["json_match"] == pytest.approx(2 / 3)
    assert {key: (one["accuracy"], one["rows"]) for key, one in scores["fields"].items()} == {
        "to": (0.5, 2),
        "day": (0, 1),
    }


@pytest.fixture
def table(tmp_path):
    """The model knows each question. Three of eight rows want another answer than it gives."""
    rows = [("Capital of France?", "paris")] * 3 + [("1+1=?", "2")] * 2 + [("Capital of France?", "<b>Lyon")] * 2
    lines = "".join(f"{label},{text}\n" for text, label in [*rows, ("1+1=?", "paris")])
    (path := tmp_path / "table.csv").write_text(f"Category,Text\n{lines}")
    return {"prompts": path, "question_fields": "text", "answer_field": "category"}


def test_wrong_answers_are_counted_as_failures_and_come_first_in_the_report(tuned, table, tmp_path, capsys):
    scores = xihe.eval_model(save_dir=tuned.save_dir, report=tmp_path / "report.html", **table)
    assert (scores["exact_match"], scores["failure_rate"], scores["stop_rate"]) == (5 / 8, 3 / 8, 1)
    assert scores["exact_match_interval"] == pytest.approx(binomtest(5, 8).proportion_ci(method="wilson"))
    assert [list(one.values()) for one in scores["confusions"]] == [["<b>Lyon", "Paris.", 2], ["paris", "2", 1]]
    assert re.search(r"exact match +62.5%\n +95% interval +30.6-86.3%", shown := capsys.readouterr().out)
    assert "2  <b>Lyon -> Paris." in shown
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    references = re.findall('class="text reference">(.*?)<', page)
    assert references[:4] == ["&lt;b&gt;Lyon", "&lt;b&gt;Lyon", "paris", "paris"] and "<b>Lyon" not in page


def test_the_result_is_in_the_files_order_whatever_the_batch_and_a_row_without_an_answer_is_not_scored(tuned, tmp_path):
    rows = [{"question": question, "answer": answer} for question, answer in CHATS] + [{"question": "1+1=?"}]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    one, many = (xihe.eval_model(save_dir=tuned.save_dir, prompts=path, batch_size=size) for size in (1, 4))
    assert one == many and [row["prompt"] for row in one["answers"]] == [row["question"] for row in rows]
    assert (one["samples"], one["scored"], one["exact_match"], one["f1"]) == (9, 8, 1, 1)
    json.dumps(one, allow_nan=False)


def test_max_samples_draws_from_the_whole_file_by_the_seed(tuned, tmp_path):
    path = write_rows(tmp_path / "sorted.jsonl", [{"question": str(n), "answer": "a"} for n in range(100)])

    def drawn(**flags):
        scores = xihe.eval_model(path, save_dir=tuned.save_dir, prompts=path, max_samples=10, max_new_tokens=1, **flags)
        assert [result["samples"] for result in scores["results"]] == [10, 10]
        return [int(row["prompt"]) for row in scores["results"][1]["answers"]]

    assert drawn() == drawn() != drawn(seed=1) and max(drawn()) > 50


def test_any_of_a_rows_answers_is_right(tuned, tmp_path, evaluate):
    rows = [
        {"question": "Capital of France?", "answers": {"text": ["the city of Paris", last]}}
        for last in ("Paris", "Rome")
    ]
    found = evaluate(tuned.save_dir, "--prompts", write_rows(tmp_path / "squad.jsonl", rows))
    assert [(one["reference"], one["right"]) for one in found["answers"]] == [
        ("Paris", True),
        ("the city of Paris", False),
    ]
