"""Mark a PDF's formulas that no line of text can hold: roots, matrices, cases, sums and integrals with limits.

A PDF keeps only their symbols, which read as another formula. One symbol gives such a formula away, and the rest of
it is what was drawn just before and after, nearby, up to the next word of prose.
"""

import re
from bisect import bisect
from collections.abc import Sequence
from itertools import groupby, pairwise
from statistics import median

from xihe.data.characters import WIDE
from xihe.documents.boxes import Rule
from xihe.documents.glyphs import Char
from xihe.documents.inline import EQUATION

_MATH_FONT = re.compile(r"(?i)math|cmmi|cmsy|symbol|[tp]x(?:mi|sy)|mtmi|katex|mjx")
_VARIABLE_FONT = re.compile(r"(?i)cmmi|[tp]xmi|mtmi|math-?(?:ital|mi)|mjx\w*-?i$")
_FUNCTION = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|lg|exp|lim|max|min|sup|inf|det|arg|mod|d[a-z]")
_SHORT_WORDS = {"as", "at", "be", "by", "if", "in", "is", "no", "of", "on", "or", "so", "to", "we"}
_OTHER_SCRIPT = re.compile(f"[\u0400-\u1cff\uac00-\ud7af{WIDE}]")  # than Latin and Greek
_BRACKET = re.compile("[][(){}|‖∣∥⟨⟩⌊⌋⌈⌉]")
_BRACKET_PIECE = re.compile("[\u239b-\u23b7\uf8e5-\uf8fe]")
_TALL = 1.5  # in ems: a bracket around more than one line
_WIDEST_GAP = 1.15  # in ems, within a formula: just over TeX's \quad


def with_formulas_marked(chars: list[Char], horizontals: Sequence[Rule]) -> list[Char]:
    """`chars` are in the order of drawing."""
    signs = signs_of_formulas(chars, horizontals)
    is_prose = _prose(chars) if signs else []
    text_size = median(char.style.size for char in chars) if signs else 0
    marked: list[Char] = []
    done = 0
    for at in signs:
        if at >= done:
            start, end = _extent(chars, at, done, is_prose, min(chars[at].style.size, text_size))
            marked += [*chars[done:start], _marker(chars, start, end)]
            done = end
    return marked + chars[done:]


def with_katex_in_order(chars: list[Char], horizontals: Sequence[Rule]) -> list[Char]:
    """A web page's formulas are drawn out of order, and their roots and brackets are drawings. Their fonts tell."""
    ordered = []
    for is_katex, run in groupby(chars, key=lambda char: "KaTeX" in char.style.font):
        for group in _clusters(list(run)) if is_katex else [list(run)]:
            ordered += _one_line_or_mark(group, horizontals) if is_katex else group
    return ordered


def _clusters(chars: list[Char]) -> list[list[Char]]:
    clusters: list[list[Char]] = []
    for before, char in zip(chars[:1] + chars, chars, strict=False):
        em, full = char.style.size, char._replace(top=min(char.top, char.baseline - 0.7 * char.style.size))
        near = [
            cluster
            for cluster in clusters[-8:]
            if _gap(cluster, full, 0.35 * em) < 1.3 * em
            or (cluster[-1] is before and _gap([before], full, 0.7 * em) < em)
        ]
        clusters = [cluster for cluster in clusters if not any(cluster is other for other in near)]
        clusters.append([*(member for cluster in near for member in cluster), char])
    return clusters


def _one_line_or_mark(formula: list[Char], horizontals: Sequence[Rule]) -> list[Char]:
    main, line = max(formula, key=lambda char: char.style.size), sorted(formula, key=lambda char: char.left)
    em, left, right = main.style.size, line[0].left, max(char.right for char in line)

    def is_its_bar(bar: Rule) -> bool:
        rise = (main.baseline - bar.at) / em
        is_centred = abs(bar.start + bar.end - left - right) < em / 2 and bar.end - bar.start < 12 * em
        return (0.15 < rise < 1.1 and left - em < bar.start < right) or (-0.6 < rise < 0 and is_centred)

    def is_broken(a: Char, b: Char) -> bool:
        """Are they above each other, or is a drawing between them?"""
        overlap = em / 4 if a.baseline == b.baseline or a.style.size != b.style.size else 0
        return b.left < a.right - overlap or (b.left - a.right > 0.7 * em and a.text != ",")

    has_rows = any(char.style.size > 0.9 * em and abs(char.baseline - main.baseline) > em / 10 for char in line)
    if has_rows or any(map(is_its_bar, horizontals)) or any(is_broken(*pair) for pair in pairwise(line)):
        mark = _marker(formula, 0, len(formula))
        baseline = main.baseline if abs(main.baseline - mark.baseline) < em / 2 else mark.baseline
        return [mark._replace(baseline=baseline, top=baseline - 0.75 * em, bottom=baseline + em / 4)]
    return [char._replace(separator="\r\n") for char in line]


def signs_of_formulas(chars: list[Char], horizontals: Sequence[Rule]) -> list[int]:
    heights = [rule.at for rule in horizontals]
    text_size = median(char.style.size for char in chars) if chars else 0

    def bars(top: float, bottom: float) -> Sequence[Rule]:
        return horizontals[bisect(heights, top) : bisect(heights, bottom)]

    def is_sign(at: int) -> bool:
        before, char, after = chars[max(at - 1, 0)], chars[at], chars[min(at + 1, len(chars) - 1)]
        em = char.style.size
        if char.text == EQUATION or char.style.is_extension or _BRACKET_PIECE.match(char.text):
            return True
        if char.text == "‾":
            return _gap([char], before) < 0
        if char.text in "∑∏∐∫∬∭∮⋃⋂⋀⋁⨁⨂":
            return any(abs(c.baseline - char.baseline) > em / 10 and _gap([char], c) < em / 2 for c in (before, after))
        if char.text in "√∛∜":  # with no bar it is a tick, or as typed
            is_shifted = abs(after.baseline - char.baseline) > em / 5 and abs(after.left - char.right) < em / 5
            return is_shifted or any(abs(b.start - char.right) < em / 3 for b in bars(char.top - em / 2, char.baseline))
        if _BRACKET.match(char.text):
            em = min(em, text_size) if "Symbol" in char.style.font else em  # whose brackets are stretched
            return char.bottom - char.top > _TALL * em or (char.text in "([{|" and _opens_stack(chars, at))
        if before.text == "=" and char.text.isalnum() and em > 0.9 * before.style.size and _opens_stack(chars, at - 1):
            return True
        if char.text == "=" and char.baseline - after.baseline > em / 3:  # a fraction that is no plain one
            return any(0 < b.start - char.right < em / 2 for b in bars(char.baseline - em / 2, char.baseline))
        # Under a bar: a mean, a complement, or a root whose sign is a drawing.
        return any(
            abs(bar.start - char.left) < em / 4
            and (is_variable(char) or (before.text in "=+−±×≠" and _MATH_FONT.search(before.style.font)))
            and (bar.end - bar.start < 3 * em or 0 <= char.left - before.right < 1.5 * em)
            for bar in bars(char.baseline - em, char.baseline - 0.45 * em)
        )

    return [at for at, char in enumerate(chars) if not char.style.fixed_width and is_sign(at)]


def _opens_stack(chars: list[Char], at: int) -> bool:
    """Is what follows above the line, with more under it? A plain fraction is one character by now."""
    before, char, em = chars[max(at - 1, 0)], chars[at], chars[at].style.size
    line = before.baseline if _gap([char], before) < em else char.baseline  # a browser's bracket is off the line
    if at + 1 == len(chars) or not -em / 4 < (top := chars[at + 1]).left - char.right < em:
        return False
    if all(other.text.isalpha() and not is_variable(other) for other in chars[at + 1 : at + 5]):
        return False  # a table's cell of two lines, which explains the sign
    return em / 5 < line - top.baseline < 4 * em and any(
        top.style.size / 2 < other.baseline - top.baseline and _gap([top], other, em) < 0
        for other in chars[at + 2 : at + 20]
        if char.left < other.left
    )


def is_variable(char: Char) -> bool:
    """A whole text may be set in a font for mathematics, but not in its italics."""
    return char.text.isalpha() and bool(re.match("[ℎ𝐀-𝟋]", char.text) or _VARIABLE_FONT.search(char.style.font))


def _gap(formula: list[Char], char: Char, reach: float = 10) -> float:
    """Across the page. It is infinite if they are more than `reach` points above each other."""
    if max(min(c.top for c in formula) - char.bottom, char.top - max(c.bottom for c in formula)) > reach:
        return float("inf")
    return max(min(c.left for c in formula) - char.right, char.left - max(c.right for c in formula))


def _prose(chars: list[Char]) -> list[bool]:
    """For each character, whether it is part of a word. Variables are in a font of their own, or stand alone."""
    words: list[list[Char]] = []
    for char in chars:
        last = words[-1][-1] if words else char
        goes_on = words and last.text.isalpha() and char.text.isalpha() and last.style == char.style
        if goes_on and abs(char.left - last.right) < 0.15 * char.style.size:
            words[-1].append(char)
        else:
            words.append([char])
    text_fonts = {word[0].style.font for word in words if len(word) > 4}
    is_prose = []
    for word in words:
        text, in_text_font = "".join(char.text for char in word), word[0].style.font in text_fonts
        is_word = len(word) > 2 or text in _SHORT_WORDS or (in_text_font and (len(word) > 1 or text in "aAI"))
        is_word = is_word and not is_variable(word[0]) and not _FUNCTION.fullmatch(text)
        is_prose += [is_word or bool(_OTHER_SCRIPT.match(text))] * len(word)
    return is_prose


def _extent(chars: list[Char], at: int, first: int, is_prose: list[bool], em: float) -> tuple[int, int]:
    start, end = at, at + 1

    def belongs(index: int) -> bool:
        char, formula = chars[index], chars[start:end]
        is_script = char.style.size < 0.85 * em and _gap(formula, char, em / 2) < em / 4
        return is_script or (not is_prose[index] and _gap(formula, char, em) < _WIDEST_GAP * em)

    while True:
        end = _end_of_rows(chars, end - 1, is_prose, em)
        if end < len(chars) and belongs(end):
            end += 1
        elif start > first and belongs(start - 1):
            start -= 1
        else:
            break
    while start < at and chars[start].text in ".,;:":  # the sentence's own
        start += 1
    while end > at + 1 and chars[end - 1].text in ".,;:" and not chars[end - 1].style.is_extension:
        end -= 1
    return start, end


def _end_of_rows(chars: list[Char], at: int, is_prose: list[bool], em: float) -> int:
    """Words beside a tall bracket, as in cases, are the formula's up to the last that is above or below its line."""
    bracket, before, end = chars[at], chars[max(at - 1, 0)], at + 1
    if not (bracket.style.is_extension or bracket.text in "([{|" or _BRACKET_PIECE.match(bracket.text)):
        return end
    pieces = [char for char in chars[max(at - 12, 0) : at + 1] if abs(char.left - bracket.left) < em / 10]
    top, bottom = min(char.top for char in pieces), max(char.bottom for char in pieces)
    line = (top + bottom) / 2 + em / 4
    if end < len(chars) and before.text == "=":  # a browser tells the height of one piece only
        line, rise = before.baseline, before.baseline - chars[end].baseline
        top, bottom = min(top, line - rise - em / 4), max(bottom, line + rise + em / 4)
    right = bracket.right
    for index in range(end, len(chars)):
        char = chars[index]
        if not (top < char.baseline < bottom + em / 10 and bracket.left < char.left < right + 8 * em):
            break
        if is_prose[index] and bracket.text in "([|" and not bracket.style.is_extension:
            break
        right = max(right, char.right)
        if abs(char.baseline - line) > 0.4 * em and bottom - top > _TALL * em:
            end = index + 1
    return end


def _marker(chars: list[Char], start: int, end: int) -> Char:
    """It stands on the line of the text beside it, if there is any."""
    formula = chars[start:end]
    top, bottom = min(char.top for char in formula), max(char.bottom for char in formula)
    beside = [
        char
        for char in chars[max(start - 1, 0) : start] + chars[end : end + 1]
        if top < char.baseline - char.style.size / 3 < bottom and _gap(formula, char) > -char.style.size / 2
    ]
    largest = max(formula, key=lambda char: char.style.size)
    middle = largest._replace(baseline=(top + bottom) / 2 + largest.style.size / 4)
    like = max(beside, key=lambda char: round(char.style.size), default=middle)
    left, right = min(char.left for char in formula), max(char.right for char in formula)
    style = like.style._replace(fixed_width=False)
    return like._replace(text=EQUATION, left=left, right=right, separator="\r\n", style=style)
