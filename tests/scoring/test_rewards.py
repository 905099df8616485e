import pytest

from tests.support import write_rows
from xihe.base.errors import UserError
from xihe.data.options import ReadOptions
from xihe.data.questions import read_questions
from xihe.scoring.rewards import Answer, Reward, RewardOptions


@pytest.fixture
def score(tmp_path):
    def score(rows, texts, source="", reward=None, weights=None, **reading):
        (tmp_path / "own.py").write_text(source)
        names = reward or (["own.py:f"] if source else [])
        options = RewardOptions(
            reward=[name.replace("own", str(tmp_path / "own")) for name in names], reward_weights=weights and [weights]
        )
        path = write_rows(tmp_path / "rows.jsonl", rows)
        (questions,) = read_questions([path], ReadOptions(**reading), options.has_own_reward)
        answers = [Answer(question, text, [5]) for question, text in zip(questions, texts, strict=True)]
        return Reward(options, questions)(answers).sum(axis=1).tolist()

    return score


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [("12", "It is 12.0.", "12 or 13"), ("Paris", "paris", "In Paris"), ('{"a": 1}', '{ "a":1 }', '{"a": 2}')],
)
def test_the_default_reward_suits_the_references(score, reference, right, wrong):
    assert score([{"question": "?", "answer": reference}] * 2, [right, wrong]) == [1, 0]


def test_rewards_are_weighted_and_none_does_not_count(score):
    source = "def f(completions, **_): return [None, 2]"
    rows = [{"question": "?", "answer": "7"}] * 2
    assert score(rows, ["7", "8"], source, ["number", "own.py:f"], "3,0.5") == [3, 1]


def test_a_function_gets_trls_keywords_with_texts(score):
    source = """
async def f(prompts, completions, completion_ids, Solution, level, trainer_state, **others):
    assert (prompts, completions, completion_ids) == (["1+1?", "2+2?"], ["2", "5"], [[5], [5]])
    assert sorted(others) == ["log_extra", "log_metric", "prompt"]
    assert (Solution, level) == (["2", "4"], [1.5, None])
    return [text == right for text, right in zip(completions, Solution)]
"""
    rows = [{"prompt": "1+1?", "Solution": "2", "level": 1.5}, {"prompt": "2+2?", "Solution": "4"}]
    assert score(rows, ["2", "5"], source) == [1, 0]


def test_messages_in_the_data_give_messages_to_the_function(score):
    source = "def f(prompts, completions): return [len(prompts[0]) + len(completions[0][0]['content'])]"
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert score([{"prompt": prompt}], ["Hello"], source) == [7]


def test_a_function_gets_the_columns_of_a_table_with_its_own_names(score):
    source = "def f(label, extra): return [label == ['x'] and extra[0]['n']]"
    rows = [{"text": "?", "label": "x", "extra": {"n": 4}}]
    assert score(rows, [""], source, question_fields="text", answer_field="label") == [4]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(**_):\n    return 1 / 0", r"raised ZeroDivisionError.*\(line 2\)"),
        ("def f(missing): return [1]", "missing.*\n.*columns are: question, answer"),
        ("def f(**_): return [float('nan')]", "gave nan, not a finite number"),
        ("def f(**_): return ['1']", "not a finite number"),
        ("def f(**_): return [1, 2]", "a list of 1 numbers.*not 2 values"),
        ("def f(**_): return 1.0", "a list of 1 numbers"),
        ("def f(**_): return [None]", "no reward applies"),
        ("def g(): pass", "no function named f"),
        ("def f(:", "cannot be run: SyntaxError"),
    ],
)
def test_a_faulty_function_is_a_clear_error(score, source, message):
    with pytest.raises(UserError, match=message):
        score([{"question": "?", "answer": "7"}], ["7"], source)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"question": "?"}, {}, "no reference answers"),
        ({"question": "?"}, {"reward": ["exact"]}, "has no reference answer"),
        ({"question": "?", "answer": "many"}, {"reward": ["number"]}, "could never be earned.*'many'"),
        ({"question": "?", "answer": "7"}, {"reward": ["accuracy"]}, "there is no reward 'accuracy'"),
        ({"question": "?", "answer": "7"}, {"weights": "1,2"}, "needs 1 number"),
        ({"text": "A document."}, {}, "holds documents"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_any_answer(score, row, settings, message):
    with pytest.raises(UserError, match=message):
        score([row], ["7"], **settings)
