"""Word's equations as LaTeX. Their bare characters would mislead: one half would read 12."""

from collections import defaultdict

from docx.oxml.ns import qn
from lxml.etree import QName, _Element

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


def latex(node: _Element) -> str:
    name = QName(node).localname
    if name == "t":
        return node.text or ""
    if name.endswith("Pr") or name == "del":
        return ""

    def setting(key: str, default: str) -> str:
        found = node.find(f"{qn(f'm:{name}Pr')}/{qn(f'm:{key}')}")
        return default if found is None else found.get(qn("m:val"), default)

    children = [(QName(child).localname, latex(child)) for child in node if not child.tag.endswith("Pr")]
    parts, texts = defaultdict(str, children), [text for _, text in children]
    if name == "f" and setting("type", "bar") == "noBar":
        return rf"{{{parts['num']} \atop {parts['den']}}}"
    if name in _FORMS:
        return _FORMS[name].format_map(parts).replace(r"\sqrt[]", r"\sqrt")
    if name == "nary":
        limits = "".join(f"{mark}{{{parts[key]}}}" for mark, key in (("_", "sub"), ("^", "sup")) if parts[key])
        return f"{setting('chr', '∫')}{limits} {parts['e']}"
    if name == "d":
        return setting("begChr", "(") + setting("sepChr", "|").join(texts) + setting("endChr", ")")
    if name == "acc":
        return parts["e"] + setting("chr", "\u0302")
    return _SEPARATORS.get(name, "").join(texts)
