"""What the scorers that suit a file's reference answers say of a model's answers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from xihe.evaluation.task import Scores, wilson_interval
from xihe.scoring.references import are_short, ends_in_a_number, suited_scorers
from xihe.scoring.scorers import SCORERS, json_fields, normalize, parse_json

MAX_CONFUSIONS = 10
MAX_FIELDS = 30


class Grader:
    """Decided on all of a file's references, so that a subset of its rows is scored in the same way."""

    def __init__(self, references: Sequence[str]) -> None:
        self.names, self.verdict = suited_scorers(references)
        distinct = len(set(map(normalize, references)))
        most_labels = min(len(references) / 2, 20 if "number_match" in self.names else 1000)
        self.has_labels = are_short(references) and "json_match" not in self.names and distinct <= most_labels

    def grade(self, answer: str, reference: str) -> Scores:
        scores = {name: SCORERS[name](answer, reference) for name in self.names}
        if "json_match" in scores and parse_json(reference) is None:  # the odd row of plain text
            scores["json_match"] = scores["exact_match"]
        if "number_match" in scores and not ends_in_a_number(reference):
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
