"""The blanks of exams and forms, which are underlined spaces. Readers wrap all underlined text in these marks."""

import re

UNDERLINED = "\ufde4\ufde5"
_BLANK = "____"


def show_blanks(line: str) -> str:
    """Takes a whole line, because the spaces between underlined words may be stored apart from them."""

    def written(found: re.Match[str]) -> str:
        if re.fullmatch(r"\s{2,}|[\t\u3000]", found[1]):
            return _BLANK
        numbered = re.fullmatch(r"\s{2,}(\(?\d{1,3}\)?)\s{2,}", found[1])  # a gap in a cloze test
        return _BLANK + numbered[1] + _BLANK if numbered else found[1]

    return re.sub(f"(?s){UNDERLINED[0]}(.*?){UNDERLINED[1]}", written, line.replace(UNDERLINED[::-1], ""))
