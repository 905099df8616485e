"""Office's and MathML's equations as LaTeX. Their bare characters would mislead: one half would read 12."""

import re
from collections import defaultdict
from collections.abc import Callable

from lxml.etree import _Element

from xihe.documents.archive import name_of, setting

_FORMS = {
    "f": r"\frac{{{num}}}{{{den}}}",
    "sSup": "{e}^{{{sup}}}",
    "sSub": "{e}_{{{sub}}}",
    "sSubSup": "{e}_{{{sub}}}^{{{sup}}}",
    "sPre": "_{{{sub}}}^{{{sup}}}{e}",
    "limLow": "{e}_{{{lim}}}",
    "limUpp": "{e}^{{{lim}}}",
    "rad": r"\sqrt[{deg}]{{{e}}}",
    "bar": r"\overline{{{e}}}",
    "func": "{fName} {e}",
}
_SEPARATORS = {"eqArr": r" \\ ", "m": r" \\ ", "mr": " & "}
_ALPHABETS = {"script": "mathcal", "fraktur": "mathfrak", "double-struck": "mathbb"}  # ℝ is not R
_MATHML_FORMS = {
    "mfrac": r"\frac{{{}}}{{{}}}",
    "mroot": r"\sqrt[{1}]{{{0}}}",
    **dict.fromkeys(("msup", "mover"), "{}^{{{}}}"),
    **dict.fromkeys(("msub", "munder"), "{}_{{{}}}"),
    **dict.fromkeys(("msubsup", "munderover"), "{}_{{{}}}^{{{}}}"),
}
_MATHML_SEPARATORS = {"mtable": r" \\ ", "mtr": " & ", "mfenced": ","}


def office_latex(node: _Element, run_text: Callable[[_Element], str]) -> str:
    """`run_text` reads the characters, which may be struck out or in the Symbol font as anywhere else."""
    name = name_of(node)
    if name == "r":
        return _in_alphabet(run_text(node), setting(node, "rPr/scr") or "")
    if name in ("del", "moveFrom") or setting(node, f"{name}Pr/ctrlPr/del") is not None:
        return ""

    def own(key: str, default: str) -> str:
        return default if (found := setting(node, f"{name}Pr/{key}")) is None else found

    children = [(name_of(child), office_latex(child, run_text)) for child in node if not name_of(child).endswith("Pr")]
    parts, texts = defaultdict(str, children), [text for _, text in children]
    if name == "f" and own("type", "bar") == "noBar":
        return rf"{{{parts['num']} \atop {parts['den']}}}"
    if name == "bar" and own("pos", "top") == "bot":
        return rf"\underline{{{parts['e']}}}"
    if name in _FORMS:
        return _FORMS[name].format_map(parts).replace(r"\sqrt[]", r"\sqrt")
    if name == "nary":
        limits = "".join(f"{mark}{{{parts[key]}}}" for mark, key in (("_", "sub"), ("^", "sup")) if parts[key])
        return f"{own('chr', '∫')}{limits} {parts['e']}"
    if name == "d":
        return own("begChr", "(") + own("sepChr", "|").join(texts) + own("endChr", ")")
    if name == "acc":
        return parts["e"] + own("chr", "\u0302")
    if name == "groupChr":  # a brace, or a reaction's arrow
        return f"{own('chr', '⏟')}{'_' if own('pos', 'bot') == 'top' else '^'}{{{parts['e']}}}"
    return _SEPARATORS.get(name, "").join(texts)


def mathml_latex(node: _Element) -> str:
    """The author's own LaTeX, if the page carries it."""
    if node.tag == "math" and (source := node.findtext(".//annotation[@encoding='application/x-tex']")):
        return source.strip()
    if node.tag in ("annotation", "annotationxml", "mphantom"):
        return ""
    parts = [mathml_latex(child) for child in node]
    if node.tag == "mfrac" and node.get("linethickness") in ("0", "0pt", "0px"):
        return "{" + r" \atop ".join(parts) + "}"
    if node.tag in _MATHML_FORMS:
        return _MATHML_FORMS[node.tag].format(*parts, "", "", "")
    text = (node.text or "").strip() + _MATHML_SEPARATORS.get(node.tag, "").join(parts)
    if node.tag == "mfenced":
        return node.get("open", "(") + text + node.get("close", ")")
    return rf"\sqrt{{{text}}}" if node.tag == "msqrt" else _in_alphabet(text, node.get("mathvariant", ""))


def _in_alphabet(text: str, alphabet: str) -> str:
    if alphabet not in _ALPHABETS:
        return text
    return re.sub("[A-Za-z0-9]+", lambda letters: f"\\{_ALPHABETS[alphabet]}{{{letters[0]}}}", text)
