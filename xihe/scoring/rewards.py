"""Rewards: a scorer that compares an answer with its reference, or a user's function that is written for trl."""

import asyncio
import inspect
import math
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.files import file_fingerprint, fingerprint
from xihe.base.flags import Flags, option
from xihe.data.questions import Question
from xihe.scoring.references import suited_scorers
from xihe.scoring.scorers import SCORERS

BUILT_IN = {"exact": "exact_match", "f1": "f1", "number": "number_match", "json": "json_match"}


class Answer(NamedTuple):
    question: Question
    text: str
    tokens: list[int]  # with the stop token, if one came


# Of the answers, and of the keywords that concern the run. None: the reward does not apply to that answer.
Score = Callable[[Sequence[Answer], dict[str, Any]], list[float | None]]


def _words(typed: list[str] | None) -> list[str]:
    return [word.strip() for one in typed or [] for word in one.split(",") if word.strip()]


@dataclass(kw_only=True)
class RewardOptions(Flags):
    reward: list[str] | None = option(
        None, "exact, f1, number, json or FILE.py:function; several add up (default: the one that suits the references)"
    )
    reward_weights: list[str] | None = option(None, "one for each --reward, such as 1,0.2")

    @property
    def reward_names(self) -> list[str]:
        return _words(self.reward)

    @property
    def has_own_reward(self) -> bool:
        return any(name not in BUILT_IN for name in self.reward_names)


class Reward:
    """The weighted sum of all that the flags name."""

    def __init__(self, options: RewardOptions, questions: Sequence[Question]) -> None:
        self.names = options.reward_names or [_suited_to(questions)]
        typed = _words(options.reward_weights)
        try:
            self.weights = list(map(float, typed)) or [1.0] * len(self.names)
        except ValueError:
            self.weights = []
        if len(self.weights) != len(self.names) or not all(map(math.isfinite, self.weights)):
            raise UserError(f"--reward_weights needs {len(self.names)} number(s), not {','.join(typed)!r}")
        columns = list(dict.fromkeys(key for question in questions for key in question.columns))
        self._scores = [_built_in(name, questions) if name in BUILT_IN else _own(name, columns) for name in self.names]
        files = [Path(name.rpartition(":")[0]) for name in self.names if name not in BUILT_IN]
        self.fingerprint = fingerprint(self.names, self.weights, *map(file_fingerprint, files))
        self.logged: dict[str, list[float]] = {}  # what the functions gave to `log_metric` during the last call

    def __call__(self, answers: Sequence[Answer], step: int = 0, steps: int = 0) -> np.ndarray:
        """[answers, rewards], each already weighted."""
        self.logged = {}
        of_run = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: self.logged.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: None,  # for trl's table of completions
        }
        values = np.array([score(answers, of_run) for score in self._scores], float).T  # None becomes NaN
        if (unscored := np.isnan(values).all(axis=1)).any():
            question = answers[int(unscored.argmax())].question.chat.turns[-1].content
            raise UserError(f"no reward applies to an answer to {question!r:.100}: {', '.join(self.names)} gave None")
        return np.nan_to_num(values) * self.weights


def _suited_to(questions: Sequence[Question]) -> str:
    if not (references := [question.references[0] for question in questions if question.references]):
        raise UserError(
            "the questions have no reference answers. If a column has them, give --question_fields and --answer_field. "
            "Or name a function that scores an answer: --reward FILE.py:NAME"
        )
    scorer = suited_scorers(references)[1] or "f1"
    name = next(name for name in BUILT_IN if BUILT_IN[name] == scorer)
    log(f"Reward: {name}, which suits the reference answers")
    return name


def _built_in(name: str, questions: Sequence[Question]) -> Score:
    scorer = SCORERS[BUILT_IN[name]]
    if bad := [one for one in questions if not any(scorer(reference, reference) for reference in one.references)]:
        has = f"has the reference {bad[0].references[0]!r:.60}" if bad[0].references else "has no reference answer"
        raise UserError(
            f"--reward {name} could never be earned for {len(bad):,} of {len(questions):,} questions: "
            f"{bad[0].chat.turns[-1].content!r:.100} {has}. Mend those rows, or choose another --reward"
        )
    return lambda answers, _: [max(scorer(one.text, right) for right in one.question.references) for one in answers]


def _own(name: str, columns: Sequence[str]) -> Score:
    file, _, function_name = name.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"there is no reward {name!r}. Choose among {', '.join(BUILT_IN)} and FILE.py:function")
    if not Path(file).is_file():
        raise UserError(f"--reward: there is no file {file}")
    sys.path.append(str(Path(file).resolve().parent))  # for what it imports from beside itself
    try:
        function = runpy.run_path(file).get(function_name)
    except Exception as error:
        raise UserError(f"{file} cannot be run: {_described(error, file)}") from None
    if not callable(function):
        raise UserError(f"{file} has no function named {function_name}")
    return partial(_call_as_trl, name, function, columns)


def _described(error: Exception, file: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def _call_as_trl(
    name: str, function: Any, columns: Sequence[str], answers: Sequence[Answer], of_run: dict[str, Any]
) -> list[float | None]:
    """Where the data has lists of messages, so have `prompts` and `completions`. Otherwise they are texts."""
    chats = [[turn.as_message() for turn in one.question.chat.turns] for one in answers]
    keywords: dict[str, Any] = {key: [one.question.columns.get(key) for one in answers] for key in columns}
    keywords |= {
        "prompts": [
            chat if one.question.is_messages else chat[-1]["content"] for one, chat in zip(answers, chats, strict=True)
        ],
        "completions": [
            [{"role": "assistant", "content": one.text}] if one.question.is_messages else one.text for one in answers
        ],
        "completion_ids": [list(one.tokens) for one in answers],
        **of_run,
    }
    parameters = inspect.signature(function).parameters
    keywords |= {key: keywords.pop(key.lower()) for key in parameters if key != key.lower() and key.lower() in keywords}
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        keywords = {key: value for key, value in keywords.items() if key in parameters}
    try:
        returned = function(**keywords)
        returned = asyncio.run(returned) if inspect.iscoroutine(returned) else returned
    except Exception as error:
        form = "a list with one message" if answers[0].question.is_messages else "a text, as each prompt in the data is"
        raise UserError(
            f"the reward {name} raised {_described(error, name.rpartition(':')[0])}\n"
            f"Each completion is {form}. The data's columns are: {', '.join(columns)}"
        ) from None
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != len(answers):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.60}"
        raise UserError(
            f"the reward {name} must return a list of {len(answers)} numbers, one for each completion, not {found}"
        )
    values = [value.item() if getattr(value, "shape", None) == () else value for value in values]
    for value, answer in zip(values, answers, strict=True):
        if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
            raise UserError(f"the reward {name} gave {value!r:.60}, not a finite number, for {answer.text!r:.100}")
    return values
