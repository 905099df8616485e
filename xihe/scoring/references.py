"""Which scorers suit a file's reference answers."""

import re
from collections.abc import Sequence
from statistics import fmean, median

from xihe.scoring.scorers import SCORERS, normalize, numbers, parse_json, words

SHORT = 8  # words. A longer reference can be said in too many ways for a match to tell right from wrong


def _is_a_number(reference: str) -> bool:
    """Nothing else in it matters: "42", "$1,200" or "50%", or the end of a worked solution."""
    if len(words(reference)) > SHORT:
        return ends_in_a_number(reference)
    if len(found := numbers(final := reference.rpartition("####")[2])) != 1:
        return False
    return not normalize(final).replace(found[0][0], "").strip("$¥€£% ")


def ends_in_a_number(reference: str) -> bool:
    """As in "5 kg" or "So it costs $42.", but not in a date, a time, a short list, or a label such as "top_10"."""
    found = numbers(reference.rpartition("####")[2])
    if not found or (len(found) > 1 and len(words(reference)) <= SHORT):
        return False
    before, after = found[-1].string[: found[-1].start()], found[-1].string[found[-1].end() :]
    is_a_part = re.search(r"([a-z_]|\d[-:.,/年月])$", before) or after.startswith("_")
    return not is_a_part and len(words(after)) <= 3


def are_short(references: Sequence[str]) -> bool:
    return median(len(words(reference)) for reference in references) <= SHORT


def suited_scorers(references: Sequence[str]) -> tuple[list[str], str | None]:
    """Those that apply, and the one among them that says right or wrong, if any can."""
    is_json = fmean(parse_json(reference) is not None for reference in references) > 0.5
    are_numbers = not is_json and fmean(map(ends_in_a_number, references)) >= 0.9
    applies = {"json_match": is_json, "number_match": are_numbers, "exact_match": True, "f1": not is_json}
    names = [name for name in SCORERS if applies[name]]
    deciders = {
        "json_match": is_json,
        "number_match": fmean(map(_is_a_number, references)) >= 0.9,
        "exact_match": are_short(references),
    }
    return names, next((name for name in names if deciders.get(name)), None)
