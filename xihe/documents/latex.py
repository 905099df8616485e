"""The parts of a formula, written as LaTeX. Symbols such as α and ≤ stay as they are, as KaTeX and pandoc read them."""

import re

_FUNCTION = re.compile(
    "(?:arc)?(?:sin|cos|tan)|(?:sin|cos|tan|cot)h|cot|sec|csc|l[gn]|log|exp|lim(?:inf|sup)?|max|min|sup|inf"
    "|det|dim|gcd|ker|deg|arg|Pr"
)
_TAKES_LIMITS = re.compile(r"[∑∏∐⋀-⋃∫-∳⨀-⨆]|\\(?:lim|max|min|sup|inf|underbrace|overbrace)")
_ESCAPES = {char: "\\" + char for char in "{}%#&$_"} | dict.fromkeys("\u200b\u2061\u2062\u2063\u2064", "")
_IN_MATH = str.maketrans(_ESCAPES | {"\\": r"\backslash ", "^": r"\hat{}", "~": r"\sim "})
_IN_TEXT = str.maketrans(_ESCAPES | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}"})
_ALPHABETS = {"script": "mathcal", "fraktur": "mathfrak", "double-struck": "mathbb", "bold": "mathbf"}  # ℝ is not R
_ACCENTS = {  # the command for one letter, then the one for several
    char.translate(_IN_MATH): commands.split()
    for chars, commands in {
        "\u0302^ˆ": "hat widehat",
        "\u0303~˜": "tilde widetilde",
        "\u0304\u0305¯‾ˉ―_\u0332": "bar overline",
        "\u20d7→": "vec overrightarrow",
        "\u20d6←": "overleftarrow",
        "\u0307˙": "dot",
        "\u0308¨": "ddot",
        "\u030cˇ": "check",
        "⏞︷": "overbrace",
        "⏟︸": "underbrace",
    }.items()
    for char in chars
}
_DELIMITERS = {"": ".", "{": r"\{", "}": r"\}", "∣": "|", "∥": r"\|", "‖": r"\|"}
_DELIMITERS |= dict.fromkeys("⟨\u2329\u3008", r"\langle ") | dict.fromkeys("⟩\u232a\u3009", r"\rangle ")
_MATRICES = {"()": "pmatrix", "[]": "bmatrix", "||": "vmatrix", r"\{.": "cases"}
_NO_BAR = r"\genfrac{}{}{0pt}{}"


def formula(latex: str) -> str:
    return latex.strip() and f"${latex.strip()}$"


def characters(text: str, style: str = "") -> str:
    """`style` is "text", or one of MathML's variants. A "normal" (upright) word is a function's name or a unit."""
    if style == "text" and re.search(r"[^\W\d_]", text):
        return rf"\text{{{text.translate(_IN_TEXT)}}}"

    def written(found: re.Match[str]) -> str:
        if not (word := found[1]):
            return found[0].translate(_IN_MATH)
        if style in _ALPHABETS:
            return rf"\{_ALPHABETS[style]}{{{word}}}"
        if style != "normal" or len(word) == 1 or word.isdecimal():
            return word
        return rf"\{word} " if _FUNCTION.fullmatch(word) else rf"\mathrm{{{word}}}"

    return re.sub(r"([A-Za-z]+|[0-9]+)|.", written, text)


def fraction(top: str, bottom: str, has_bar: bool = True) -> str:
    return (r"\frac" if has_bar else _NO_BAR) + f"{{{top}}}{{{bottom}}}"


def root(base: str, degree: str = "") -> str:
    return rf"\sqrt[{degree}]{{{base}}}" if degree else rf"\sqrt{{{base}}}"


def scripts(base: str, lower: str = "", upper: str = "") -> str:
    if not base or (base.endswith("}") and re.search(r"[_^]\{", base)):  # x^{2}^{3} is an error
        base = f"{{{base}}}"
    return base.rstrip() + "".join(f"{mark}{{{script}}}" for mark, script in (("_", lower), ("^", upper)) if script)


def stacked(base: str, mark: str, side: str) -> str:
    """An accent, a brace or a limit. `side` is "over" or "under"."""
    if not mark:
        return base
    if commands := _ACCENTS.get(mark):
        command = commands[0 if len(base) == 1 and side == "over" else -1]
        if side == "over" or command.startswith(("over", "under")):
            return rf"\{command.replace('over', side)}{{{base}}}"
    if _TAKES_LIMITS.match(base):
        return f"{base.rstrip()}{'^' if side == 'over' else '_'}{{{mark}}}"
    return rf"\{side}set{{{mark}}}{{{base}}}"


def rows(lines: list[str], environment: str = "matrix") -> str:
    return rf"\begin{{{environment}}}" + r" \\ ".join(lines) + rf"\end{{{environment}}}"


def fenced(opening: str, inside: str, closing: str) -> str:
    """Either bracket may be missing, as the closing one of a piecewise function is."""
    left, right = (_DELIMITERS.get(bracket, bracket) for bracket in (opening, closing))
    if left + right == "()" and re.fullmatch(re.escape(_NO_BAR) + r"(\{([^{}]|\{[^{}]*\})*\}){2}", inside):
        return r"\binom" + inside.removeprefix(_NO_BAR)
    matrix = re.fullmatch(r"\\begin\{matrix\}((?:(?!\\begin).)*)\\end\{matrix\}", inside)
    name = _MATRICES.get(left + right)
    if matrix and name and not (name == "cases" and any(row.count("&") > 1 for row in matrix[1].split(r"\\"))):
        return rows([matrix[1]], name)
    return (
        left + inside + right
        if opening and closing and r"\begin" not in inside
        else rf"\left{left}{inside}\right{right}"
    )
