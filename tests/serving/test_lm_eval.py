"""lm-eval gets from the server what it gets from the export."""

import json

import pytest
import torch

from tests.serving.conftest import running
from tests.support import CHATS, write_rows
from xihe.data.chatml import ANSWER_HEADER


def scores(model, path):
    """Each task's metrics, and the model's raw answers."""
    import datasets
    from lm_eval import evaluate
    from lm_eval.api.task import ConfigurableTask

    rows = datasets.Dataset.from_list(list(map(json.loads, path.read_text(encoding="utf-8").splitlines())))
    asked = {"doc_to_text": "question", "target_delimiter": ""}
    until = {"until": ["three"], "max_gen_toks": 16}
    kinds = {
        "multiple_choice": asked | {"doc_to_choice": "options", "doc_to_target": "label"},
        "loglikelihood": asked | {"doc_to_target": "answer"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{question}}{{answer}}"},
        "generate_until": asked | {"doc_to_target": "answer", "generation_kwargs": until},
    }
    common = {"test_split": "test", "num_fewshot": 0, "custom_dataset": lambda **_: {"test": rows}}
    tasks = {k: ConfigurableTask(config=task | common | {"task": k, "output_type": k}) for k, task in kinds.items()}
    found = evaluate(model, {"tasks": tasks}, bootstrap_iters=0)
    results = {(k, name): value for k in kinds for name, value in found["results"][k].items()}
    metrics = {key: value for key, value in results.items() if isinstance(value, float)}
    return metrics, {k: [sample["filtered_resps"] for sample in found["samples"][k]] for k in kinds}


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    """After the whole of a known answer, the one token that lm-eval asks for is the end token."""
    rows = [
        {"question": f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>{ANSWER_HEADER}", "answer": answer}
        | {"options": [answer, "Rome."], "label": number % 3 // 2}
        for number, (question, answer) in enumerate([*CHATS, ("Who?", "Nobody knows.")])
    ]
    write_rows(path := tmp_path_factory.mktemp("tasks") / "questions.jsonl", rows)
    return path


@pytest.fixture(scope="module")
def of_the_export(exported, questions):
    from lm_eval.models.huggingface import HFLM

    return scores(HFLM(str(exported), device="cpu", dtype="float32"), questions)


@pytest.mark.parametrize("settings", [{}, {"batch_size": 4}], ids=str)
def test_local_completions_scores_as_the_export_does(folder, exported, questions, of_the_export, settings):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    with running(folder, load=lambda served: served.load(torch.device("cpu"), "float32"), temperature=0.7) as server:
        url = f"{server.url}/v1/completions"
        model = LocalCompletionsAPI(base_url=url, model="xihe", tokenizer=str(exported), **settings)
        (metrics, answers), (their_metrics, their_answers) = scores(model, questions), of_the_export
    assert metrics == pytest.approx(their_metrics, rel=1e-4)
    # The answer to the unknown question is noise. Bytes that make no character are U+FFFD there, and dropped here.
    assert answers["generate_until"] == [[text.replace("\ufffd", "")] for (text,) in their_answers["generate_until"]]
    assert 0 < metrics["generate_until", "exact_match,none"] < 1
    for kind in answers.keys() - {"generate_until"}:  # log-likelihoods, with whether each is the greedy answer
        torch.testing.assert_close(torch.tensor(answers[kind]), torch.tensor(their_answers[kind]), rtol=0, atol=1e-3)
