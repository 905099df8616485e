"""Rows that hold several records, as in Self-Instruct and SQuAD, and SQuAD's lists of answers."""

from collections.abc import Iterable, Iterator
from typing import Any

from xihe.data import keys
from xihe.data.records import BadRow, EmptyText, Row
from xihe.data.values import Tracked, as_text, named

FURTHER_ANSWERS = "answers after the first"  # a key that is added to a row, to be named if nothing takes it
NO_ANSWER = "unanswerable"  # as in lm-eval


def split_rows(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        if not isinstance(row.value, dict) or row.problem:
            yield row
            continue
        try:
            entries = _entries(named(row.value))
        except BadRow as error:
            yield Row(row.place, problem=str(error))
            continue
        for number, entry in enumerate(entries, 1):
            yield Row(f"{row.place}, entry {number}" if len(entries) > 1 else row.place, entry)


def _entries(row: Tracked) -> list[Tracked]:
    if _is_a_whole_table(row):
        raise BadRow('this is a whole table in one object. In pandas, save it with to_json(path, orient="records")')
    if "instances" in row:
        if not isinstance(instances := row.peek("instances"), list) or not instances:
            raise BadRow('"instances" must be a list of objects, each with an "output"')
        return _spread(row, "instances")
    if row.key_among(("text", *keys.ASKS, *keys.LISTS)):  # a record, whatever else it holds
        return [row]
    if _are_objects(paragraphs := row.peek("paragraphs")) and all("qas" in named(one) for one in paragraphs):
        return [question for paragraph in _spread(row, "paragraphs") for question in _spread(paragraph, "qas")]
    return _spread(row, "qas") if _are_objects(row.peek("qas")) else [row]


def _is_a_whole_table(row: Tracked) -> bool:
    """As pandas writes one by default, with orient="index", and with orient="split"."""
    if not row or not all(isinstance(value, dict) and value for value in row.values()):
        return row.keys() - {"index"} == {"columns", "data"}
    return all(map(str.isdigit, row)) or all(str(key).isdigit() for column in row.values() for key in column)


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _spread(row: Tracked, key: str) -> list[Tracked]:
    """Each object under `key` becomes a row, with the other keys of the row that holds it."""
    if not isinstance(entries := row.peek(key), list):
        raise BadRow(f'"{key}" must be a list of objects')
    shared = {name: value for name, value in row.items() if name != key}
    return [named(shared | dict(named(entry, f'an entry of "{key}"').items())) for entry in entries]


def has_spans(row: Tracked) -> bool:
    """Whether "answers" lists the answers that would each be right, in one of SQuAD's forms."""
    answers: Any = row.peek("answers")
    if isinstance(answers, dict):
        return isinstance(answers.get("text"), list)
    if not isinstance(answers, list):
        return False
    if _are_objects(answers) and all("text" in answer for answer in answers):
        return True
    return bool(row.key_among(keys.PASSAGES)) and all(isinstance(answer, str) for answer in answers)


def span_answer(row: Tracked) -> str:
    """The first answer. The others go under FURTHER_ANSWERS, for scoring."""
    answers = row["answers"]
    if isinstance(answers, dict):
        texts = row.nested(answers, "answers")["text"]
    else:
        texts = [one if isinstance(one, str) else row.nested(one, "answers").get("text") for one in answers]
    if row.get("is_impossible") is False and not texts:
        raise EmptyText("the question is not marked as impossible, but has no answer")
    first, *others = dict.fromkeys(as_text(text, "answers") for text in texts or [NO_ANSWER])
    row[FURTHER_ANSWERS] = others
    return first
