"""Multiple choice, against lm-eval."""

import csv
import json

import numpy as np
import pytest

from tests.support import random_model, save_model, write_rows
from xihe.base.errors import UserError
from xihe.convert.folder import export
from xihe.evaluation.choices import Choices
from xihe.evaluation.task import chance_scores

HEADER = ",Question,A,B,C,D,Answer\n"
SUMS = HEADER + "".join(f"{n},{n}加一等于___,{n + 1},零,很多很多,不知道,{'ABCD'[n % 4]}\n" for n in range(12))
CAUSES = [
    {"premise": f"It rained {n} days.", "choice1": "Clouds came.", "choice2": f"The {n} lakes rose.", "label": n % 2}
    | {"question": ["cause", "effect"][n % 3 % 2]}
    for n in range(12)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("models"), random_model(vocab_size=6400)
    export(model, save_model(model, folder, context=512), folder / "HF", "auto", "float32")
    return folder


def by_lm_eval(folder, path, style, connectors):
    """A local task over the same file. The letter prompt and XCOPA's functions are those of lm-eval's own tasks."""
    import datasets
    from lm_eval import evaluate
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks.xcopa import utils as xcopa

    lines = path.read_text(encoding="utf-8").splitlines()
    if path.suffix == ".csv":
        rows = list(csv.DictReader(lines))
        listed = "A. {{A}}\nB. {{B}}\nC. {{C}}\nD. {{D}}\n" if style == "letter" else ""
        task = {
            "doc_to_text": "<|endoftext|>{{Question.strip()}}\n" + listed + "答案：",
            "doc_to_choice": lambda row: [letter if listed else row[letter] for letter in "ABCD"],
            "doc_to_target": lambda row: "ABCD".index(row["Answer"]),
        }
    else:
        rows, connector = list(map(json.loads, lines)), dict(zip(("cause", "effect"), connectors, strict=True))
        task = {
            "doc_to_text": lambda row: "<|endoftext|>" + xcopa.doc_to_text(row, connector),
            "doc_to_choice": xcopa.doc_to_choice,
            "doc_to_target": "label",
        }
    task |= {"task": "local", "output_type": "multiple_choice", "test_split": "test", "num_fewshot": 0}
    task["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(rows)}
    model = HFLM(str(folder / "HF"), device="cpu", dtype="float32", batch_size=8)
    found = evaluate(model, {"tasks": {"local": ConfigurableTask(config=task)}}, bootstrap_iters=0)
    samples = sorted(found["samples"]["local"], key=lambda sample: sample["doc_id"])
    return found["results"]["local"], [[value for value, _ in sample["filtered_resps"]] for sample in samples]


@pytest.mark.parametrize(
    ("source", "style", "connectors"),
    [
        ("sums.csv", "text", None),
        ("sums.csv", "letter", None),
        ("causes.jsonl", "text", ("because", "therefore")),
        ("cmmlu/test/elementary_commonsense.csv", "text", None),
        ("xcopa_test.zh.jsonl", "text", ("因为", "所以")),
    ],
)
def test_accuracy_and_log_likelihoods_equal_lm_evals(
    folder, tmp_path, evaluate, monkeypatch, request, source, style, connectors
):
    texts = {"sums.csv": SUMS, "causes.jsonl": "\n".join(map(json.dumps, CAUSES))}
    text = texts.get(source) or (request.getfixturevalue("real_data") / "choice" / source).read_text(encoding="utf-8")
    path, ours, compute = tmp_path / source.split("/")[-1], [], Choices.log_likelihoods
    path.write_text("\n".join(text.splitlines()[:25]), encoding="utf-8")
    monkeypatch.setattr(Choices, "log_likelihoods", lambda *given: ours.extend(compute(*given)) or ours)
    found = evaluate(folder, path, "--choice_style", style, "--batch_size", 5)

    results, theirs = by_lm_eval(folder, path, style, connectors)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert (found["accuracy"], found["accuracy_norm"]) == (results["acc,none"], results["acc_norm,none"])
    assert found["chance"] == 1 / len(theirs[0]) and found["tokens"] >= found["samples"] == len(theirs)


def test_the_interval_is_wilsons():
    from scipy.stats import binomtest

    for right, count in ((0, 5), (7, 8), (60, 198), (3, 3)):
        expected = binomtest(right, count).proportion_ci(method="wilson")
        assert chance_scores(right / count, count, 0.5)["accuracy_interval"] == pytest.approx(expected, abs=1e-6)


def test_a_folder_is_one_row_and_a_long_question_is_dropped(folder, tmp_path, evaluate):
    table = f"Quiz\n\nanswer;question;a;b;c\nｂ;Two?;1;2;\nC;Three?;1;2;3\nA;{'Long? ' * 40};1;2;3\n"
    (tmp_path / "quiz.csv").write_text(table, encoding="gb18030")
    write_rows(tmp_path / "causes.jsonl", CAUSES[:1])
    found = evaluate(folder, tmp_path, "--max_seq_len", 32)
    assert (found["kind"], found["rows"], found["samples"], found["dropped"]) == ("choice", 4, 3, 1)
    assert found["chance"] == pytest.approx((1 / 2 + 1 / 2 + 1 / 3) / 3)


@pytest.mark.parametrize(
    ("row", "message"),
    [("9,Q,1,2,3,4,E", "must be one of A, B, C, D, but is 'E'"), ("9,Q,1,,3,4,A", '"b" is empty')],
)
def test_a_bad_question_is_named_or_skipped(folder, tmp_path, evaluate, row, message):
    (path := tmp_path / "quiz.csv").write_text(SUMS + row, encoding="utf-8")
    with pytest.raises(UserError, match=f"line 14: .*{message}"):
        evaluate(folder, path)
    assert evaluate(folder, path, "--skip_bad_rows")["skipped"] == 1
