"""Which scorers suit a file's reference answers, and what they say of a model's answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, median

from xihe.evaluation.task import Scores, wilson_interval
from xihe.scoring.scorers import SCORERS, json_fields, normalize, numbers, parse_json, words

SHORT = 8  # words. A longer reference can be said in too many ways for a match to tell right from wrong
MAX_CONFUSIONS = 10
MAX_FIELDS = 30


def _is_a_number(reference: str) -> bool:
    """Nothing else in it matters: "42", "$1,200" or "50%", or the end of a worked solution."""
    if len(words(reference)) > SHORT:
        return _ends_in_a_number(reference)
    if len(found := numbers(final := reference.rpartition("####")[2])) != 1:
        return False
    return not normalize(final).replace(found[0][0], "").strip("$¥€£% ")


def _ends_in_a_number(reference: str) -> bool:
    """As in "5 kg" or "So it costs $42.", but not in a date, a time, a short list, or a label such as "top_10"."""
    found = numbers(reference.rpartition("####")[2])
    if not found or (len(found) > 1 and len(words(reference)) <= SHORT):
        return False
    before, after = found[-1].string[: found[-1].start()], found[-1].string[found[-1].end() :]
    is_a_part = re.search(r"([a-z_]|\d[-:.,/年月])$", before) or after.startswith("_")
    return not is_a_part and len(words(after)) <= 3


class Grader:
    """Decided on all of a file's references, so that a subset of its rows is scored in the same way."""

    def __init__(self, references: Sequence[str]) -> None:
        is_json = fmean(parse_json(reference) is not None for reference in references) > 0.5
        are_numbers = not is_json and fmean(map(_ends_in_a_number, references)) >= 0.9
        are_short = median(len(words(reference)) for reference in references) <= SHORT
        distinct = len(set(map(normalize, references)))
        most_labels = min(len(references) / 2, 20 if are_numbers else 1000)
        self.has_labels = are_short and not is_json and distinct <= most_labels
        applies = {"json_match": is_json, "number_match": are_numbers, "exact_match": True, "f1": not is_json}
        self.names = [name for name in SCORERS if applies[name]]
        deciders = {
            "json_match": is_json,
            "number_match": fmean(map(_is_a_number, references)) >= 0.9,
            "exact_match": are_short,
        }
        self.verdict = next((name for name in self.names if deciders.get(name)), None)  # says right or wrong

    def grade(self, answer: str, reference: str) -> Scores:
        scores = {name: SCORERS[name](answer, reference) for name in self.names}
        if "json_match" in scores and parse_json(reference) is None:  # the odd row of plain text
            scores["json_match"] = scores["exact_match"]
        if "number_match" in scores and not _ends_in_a_number(reference):
            scores["number_match"] = scores["exact_match"]
        return {"reference": reference, **scores, "right": bool(scores[self.verdict]) if self.verdict else None}

    def best_grade(self, answer: str, references: Sequence[str]) -> Scores:
        """Where several answers are right, the closest counts, as in SQuAD."""
        grades = [self.grade(answer, reference) for reference in references]
        return max(grades, key=lambda grade: (bool(grade["right"]), grade["exact_match"], grade.get("f1", 0)))

    def summarize(self, graded: Sequence[Scores]) -> Scores:
        """Of rows that have `answer` and what `grade` gave."""
        scores: Scores = {"scored": len(graded)}
        for name in self.names:
            mean = fmean(row[name] for row in graded)
            scores |= {name: mean, f"{name}_interval": wilson_interval(mean, len(graded))}
        if "json_match" in self.names:
            fields = defaultdict(list)
            for row in graded:
                for key, is_right in json_fields(row["answer"], row["reference"]).items():
                    fields[key].append(is_right)
            commonest = sorted(fields.items(), key=lambda field: -len(field[1]))[:MAX_FIELDS]
            scores["fields"] = {
                key: {"accuracy": fmean(hits), "rows": len(hits), "interval": wilson_interval(fmean(hits), len(hits))}
                for key, hits in commonest
            }
        if self.has_labels:
            wrong = Counter((row["reference"], row["answer"].strip()) for row in graded if not row["right"])
            scores["confusions"] = [
                {"reference": reference, "answer": answer, "count": count}
                for (reference, answer), count in wrong.most_common(MAX_CONFUSIONS)
            ]
        return scores
