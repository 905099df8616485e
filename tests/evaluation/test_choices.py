"""Multiple choice, against lm-eval."""

import csv
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.support import random_model, save_model, write_rows
from xihe.base.errors import UserError
from xihe.convert.folder import export
from xihe.data.layouts import parse_record
from xihe.data.reader import read_records
from xihe.data.records import BadRow
from xihe.evaluation.choices import Choices, holds_choices
from xihe.evaluation.questions import first_number, parse_question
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


WORDS = ["Wind", "The moon ", "a lot of rain", "4"]
BENCHMARKS = {
    "mmlu_high_school_us_history": [
        {
            "question": f" What causes {n} tides?\n",
            "subject": "high_school_us_history",
            "choices": WORDS,
            "answer": n % 4,
        }
        for n in range(8)
    ],
    "arc_easy": [
        {"id": f"x{n}", "question": f"What causes {n} tides?", "answerKey": labels[n % 3]}
        | {"choices": {"text": [*WORDS, "Fish"][: len(labels)], "label": list(labels)}}
        for n, labels in enumerate(["ABCD", "1234", "ABC", "ABCDE"] * 2)
    ],
    "hellaswag": [
        {"activity_label": "Tea", "ctx_a": start, "ctx_b": rest, "ctx": f"{start} {rest}".strip(), "label": str(n % 4)}
        | {"endings": ["boils it.", "[substeps] Eat it. [title] Rest.", ", flies.", "melts  slowly."]}
        for n, (start, rest) in enumerate(
            [
                ("A man fills a kettle.", "he"),
                ("[header] How to brew [title] Boil water. [step]", ""),
                ("Go.", "the TV"),
            ]
            * 2
        )
    ],
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmarks_layout_scores_as_under_lm_evals_own_task(folder, tmp_path, evaluate, monkeypatch, name):
    """Only the rows are ours, and the token that opens a document."""
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks._yaml_loader import load_yaml

    ours, compute = [], Choices.log_likelihoods
    monkeypatch.setattr(Choices, "log_likelihoods", lambda *given: ours.extend(compute(*given)) or ours)
    found = evaluate(folder, write_rows(tmp_path / "rows.jsonl", BENCHMARKS[name]))

    place = {"arc_easy": "arc", "hellaswag": "hellaswag"}.get(name, "mmlu/default")
    task = load_yaml(Path(lm_eval.__file__).parent / "tasks" / place / f"{name}.yaml")
    rows = datasets.Dataset.from_list(BENCHMARKS[name])
    task["custom_dataset"] = lambda **_: dict.fromkeys(("train", "dev", "validation", "test"), rows)
    task["description"] = "<|endoftext|>" + task.get("description", "")
    model = HFLM(str(folder / "HF"), device="cpu", dtype="float32", batch_size=8)
    theirs = lm_eval.evaluate(model, {"tasks": {name: ConfigurableTask(config=task)}}, bootstrap_iters=0)
    samples = sorted(theirs["samples"][name], key=lambda sample: sample["doc_id"])
    for options, sample in zip(ours, samples, strict=True):
        np.testing.assert_allclose(options, [value for value, _ in sample["filtered_resps"]], atol=1e-3)
    results = theirs["results"][name]
    assert found["accuracy"] == results["acc,none"]
    assert found["accuracy_norm"] == results.get("acc_norm,none", results["acc,none"])  # letters are equally long


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "question,option_a,option_b,option_c,answer\nQ,x,y,z,B"),
        ("a.csv", "Question;Option (A);Option (B);Option (C);Option (D);Correct\nQ;x;y;z;;(b)"),
        ("a.csv", "题目,选项A,选项B,选项C,正确答案\nQ,x,y,z,Ｂ"),
        ("a.csv", "问题,A,B,C,答案\nQ,x,y,z,B"),
        ("a.csv", "question,choice1,choice2,choice3,answer\nQ,x,y,z,2"),
        ("a.csv", 'question,options,answer\nQ,"[""x"", ""y"", ""z""]",y'),
        ("a.csv", "问题,选项一,选项二,选项三,答案\nQ,x,y,z,B"),
        ("a.csv", "问题,选项甲,选项乙,选项丙,答案\nQ,x,y,z,y"),
        ("a.csv", "question,opa,opb,opc,answer\nQ,x,y,z,B"),
        ("a.csv", "question,option,answer\nQ,\"{'A': 'x', 'B': 'y', 'C': 'z'}\",B"),
        ("a.json", '{"question": "Q", "option": {"A": "x", "B": "y", "C": "z"}, "answer": "B"}'),
        ("a.json", '{"question": "Q", "choice": ["x", "y", "z"], "answer": "y"}'),
        ("a.json", '{"input": "Q", "A": "x", "B": "y", "C": "z", "target": "B"}'),
        ("a.json", '{"question": "Q", "options": {"A": "x", "B": "y", "C": "z"}, "answer": "y"}'),
        ("a.json", '{"data": [{"question": "Q", "options": ["x", "y", "z"], "answer": "B"}]}'),
    ],
)
def test_options_are_found_wherever_they_are_kept_and_never_make_a_chat(tmp_path, name, content):
    (path := tmp_path / name).write_text(content, encoding="utf-8")
    assert holds_choices(path)
    assert list(read_records(path, partial(parse_question, style="auto"))) == [("Q", "Q\nAnswer:", ["x", "y", "z"], 1)]
    with pytest.raises(UserError, match="multiple-choice"):
        list(read_records(path, parse_record))


def test_the_original_arc_layout_and_a_passage():
    options = [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}]
    row = {"question": {"stem": "Q", "choices": options}, "answerKey": "B"}
    assert parse_question(row, "auto") == ("Q", "Question: Q\nAnswer:", ["x", "y"], 1)
    row = {"passage": "P", "question": "Q", "a": "x", "b": "y", "answer": "A"}
    assert parse_question(row, "letter") == ("Q", "P\nQ\nA. x\nB. y\nAnswer:", ["A", "B"], 0)
    assert parse_question(row | {"passage": ["P", "R"]}, "text").prompt == "P\nR\nQ\nAnswer:"


LISTED = {"question": "Q", "options": ["x", "y", "z"]}
NUMBERED = {"question": "Q", "option1": "x", "option2": "y", "option3": "z"}
MMLU = {"question": "Q", "choices": ["x", "y", "z"], "subject": "s"}


@pytest.mark.parametrize(
    ("row", "key", "answers", "right"),
    [
        (LISTED, "answer", [1.0, 2, 0], "yzx"),
        (LISTED, "answer", [1, "2", 3.0, "A", "y"], "xyzxy"),
        (NUMBERED, "answer", [1, 2], "xy"),
        (NUMBERED, "answer", [1, 0], "yx"),
        (MMLU, "answer", [1, 2], "yz"),
        (MMLU, "answer", [1, 3], "xz"),
        ({"question": "Q", "opa": "x", "opb": "1", "opc": "z"}, "cop", [1, 3], "xz"),
        ({"question": "Q", "opa": "1", "opb": "y", "opc": "z"}, "cop", [1, 0], "y1"),
        ({"question": "Q", "options": ["3", "7", "9"]}, "answer", ["3", "7"], "37"),
    ],
)
def test_the_whole_file_decides_whether_answers_count_from_0_or_1(tmp_path, row, key, answers, right):
    write_rows(path := tmp_path / "quiz.jsonl", [row | {key: answer} for answer in answers])
    questions = read_records(path, partial(parse_question, style="text", first=first_number(path)))
    assert "".join(question.options[question.answer] for question in questions) == right


@pytest.mark.parametrize(
    ("answers", "message"),
    [([1, 2], "line 1: the answer 1 may count the options from 0 or from 1"), ([1, 3, 0], r"0 \(line 3.* 1 \(line 2")],
)
def test_a_file_that_does_not_show_how_it_counts_is_refused_whole(folder, tmp_path, evaluate, answers, message):
    path = write_rows(tmp_path / "quiz.jsonl", [LISTED | {"answer": answer} for answer in answers])
    with pytest.raises(UserError, match=message) as refusal:
        evaluate(folder, path, "--skip_bad_rows")
    assert "--skip_bad_rows" not in str(refusal.value)


def test_each_file_of_a_folder_counts_in_its_own_way(folder, tmp_path, evaluate):
    for name, answers in {"n/0": [0, 1], "n/1": [2, 3], "l/0": "AB", "l/1": "BC"}.items():
        (path := tmp_path / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        write_rows(path, [LISTED | {"answer": answer} for answer in answers])
    assert evaluate(folder, tmp_path / "n")["loss"] == evaluate(folder, tmp_path / "l")["loss"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"options": ["1", "2", "3"], "answer": "2"}, "one option's text and another's label"),
        ({"a": "an", "b": "a", "answer": "a"}, "one option's text and another's label"),
        ({"choices": ["1", "2"], "answer": 2}, "must be one of 0, 1"),
        ({"a": "x", "b": "y", "answer": 1}, "must be one of A, B"),
        ({"a": "x", "b": "y", "answer": "AB"}, "must be one of A, B"),
        ({"options": "['x' 'y' 'z']", "answer": "A"}, "not valid JSON"),
        ({"options": "A. x B. y", "answer": "A"}, "must list 2 to 26 options"),
    ],
)
def test_a_right_option_that_could_be_misread_is_refused(row, message):
    with pytest.raises(BadRow, match=message):
        parse_question({"question": "Q"} | row, "auto")


def test_the_interval_is_wilsons():
    from scipy.stats import binomtest

    for right, count in ((0, 5), (7, 8), (60, 198), (3, 3)):
        expected = binomtest(right, count).proportion_ci(method="wilson")
        assert chance_scores(right / count, count, 0.5)["accuracy_interval"] == pytest.approx(expected, abs=1e-6)


def test_a_folder_is_one_row_and_a_long_question_is_dropped(folder, tmp_path, evaluate):
    table = f"Quiz\n\nanswer;question;a;b;c\nｂ;Two?;1;2;\nC;Three?;1;2;3\nA;{'Long? ' * 40};1;2;3\n"
    (tmp_path / "quiz.csv").write_text(table, encoding="utf-8-sig")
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
