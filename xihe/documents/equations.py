"""Office's and MathML's equations as LaTeX. Their bare characters would mislead: one half would read 12."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable

from lxml.etree import _Element

from xihe.documents.archive import name_of, setting
from xihe.documents.blanks import show_blanks
from xihe.documents.latex import characters, fenced, fraction, root, rows, scripts, stacked

_ON = ("", "1", "on", "true")
_FIELD_TOKEN = re.compile(r"(?i)((?:\\[lrb]c ?\\. ?|\\[a-z]+(?: ?-?\d+)? ?)*\()|(\\?.)")


def office_latex(node: _Element, run_text: Callable[[_Element], str]) -> str:
    """`run_text` reads the characters, which may be struck out or in the Symbol font as anywhere else."""
    name = name_of(node)

    def own(key: str, default: str = "off") -> str:
        return default if (found := setting(node, f"{name}Pr/{key}")) is None else found

    if name == "r":
        is_upright = own("sty") == "p" or name_of(node.getparent()) == "fName"
        style = "text" if own("nor") in _ON else "bold" if own("sty") in ("b", "bi") else "normal" * is_upright
        return characters(show_blanks(run_text(node)), own("scr", "roman").replace("roman", "") or style)
    if name in ("del", "moveFrom") or own("ctrlPr/del") in _ON or (name == "phant" and own("show", "") not in _ON):
        return ""
    children = [(name_of(child), office_latex(child, run_text)) for child in node if not name_of(child).endswith("Pr")]
    parts, texts = defaultdict(str, children), [text for _, text in children]
    base = parts["e"]
    match name:
        case "f":
            return fraction(parts["num"], parts["den"], own("type") != "noBar")
        case "rad":
            return root(base, parts["deg"])
        case "sSup" | "sSub" | "sSubSup":
            return scripts(base, parts["sub"], parts["sup"])
        case "sPre":
            return scripts("", parts["sub"], parts["sup"]) + base
        case "nary":
            return f"{scripts(own('chr', '∫'), parts['sub'], parts['sup'])} {base}"
        case "func":
            return f"{parts['fName'].rstrip()} {base}"
        case "limLow" | "limUpp":
            return stacked(base, parts["lim"], "under" if name == "limLow" else "over")
        case "bar":
            return rf"\{'under' if own('pos') == 'bot' else 'over'}line{{{base}}}"
        case "acc":
            return stacked(base, characters(own("chr", "\u0302")), "over")
        case "groupChr":
            mark, side = characters(own("chr", "⏟")), "over" if own("pos") == "top" else "under"
            if mark not in "⏟⏞" and own("pos", "bot") == own("vertJc"):  # a reaction's arrow, which is on the line
                return stacked(mark, base, "under" if side == "over" else "over")
            return stacked(base, mark, side)
        case "borderBox":
            return rf"\{'cancel' if own('strikeBLTR') in _ON or own('strikeTLBR') in _ON else 'boxed'}{{{base}}}"
        case "d":
            return fenced(own("begChr", "("), characters(own("sepChr", "|")).join(texts), own("endChr", ")"))
        case "m":
            return rows(texts)
        case "eqArr":  # Word stores the places to align as &, and puts # before an equation's number
            return rows([text.replace(r"\&", "&").replace(r"\#", r"\quad ") for text in texts], "aligned")
    return (" & " if name == "mr" else "").join(texts)


def field_latex(code: str) -> str:
    r"""Word's EQ field, in which exam papers write their formulas: \f(1,\r(2)) is one over the root of two."""
    calls = [("", [""])]  # the switches and the arguments so far, for each bracket that is open
    for switches, char in _FIELD_TOKEN.findall(code):
        if switches:
            calls.append((re.sub(r"(?<!\\) ", "", switches.lower()), [""]))
        elif char == "," and len(calls) > 1:
            calls[-1][1].append("")
        else:
            text = _field_call(*calls.pop()) if char == ")" and len(calls) > 1 else characters(char[-1])
            calls[-1][1][-1] += text
    return "(".join(",".join(arguments) for _, arguments in calls)


def _field_call(switches: str, arguments: list[str]) -> str:
    first, second, third, *_ = *arguments, "", ""
    match switches[:2]:
        case "(":
            return f"({','.join(arguments)})"
        case r"\f":
            return fraction(first, second)
        case r"\r":
            return root(second, first) if second else root(first)
        case r"\i":
            return f"{scripts('∑' if 'su' in switches else '∏' if 'pr' in switches else '∫', first, second)} {third}"
        case r"\s" if not second:
            return f"{'_' if 'do' in switches else '^'}{{{first}}}"
        case r"\x":
            command = {r"\x\to(": "overline", r"\x\bo(": "underline"}.get(switches, "boxed")
            return rf"\{command}{{{first}}}"
        case r"\o" if second.startswith(("^{", "_{")) and not first.startswith(("^", "_")):  # printed over each other
            return stacked(first, second[2:-1], "over" if second[0] == "^" else "under") + third
        case r"\a" | r"\s":
            width = int(found[1]) if (found := re.search(r"\\co([1-9]\d*)", switches)) else 1
            return rows([" & ".join(arguments[at : at + width]) for at in range(0, len(arguments), width)])
        case r"\b":
            given = dict(re.findall(r"\\([lrb])c\\(.)", switches)) or {"b": "("}
            both = given.get("b", "")
            closing = both.translate(str.maketrans("([{<", ")]}>"))
            return fenced(given.get("l", both).strip(), ",".join(arguments), given.get("r", closing).strip())
    return "".join(arguments)


def mathml_latex(node: _Element) -> str:
    """The author's own LaTeX, if the page carries it."""
    if node.tag == "math" and (source := node.findtext(".//annotation[@encoding='application/x-tex']")):
        return source.strip()
    if node.tag in ("annotation", "annotationxml", "mphantom"):
        return ""
    parts = [mathml_latex(child) for child in node]
    first, second, third, *_ = *parts, "", "", ""
    match node.tag:
        case "mfrac":
            return fraction(first, second, not re.fullmatch("[0.]+[a-z]*", node.get("linethickness", "")))
        case "msqrt":
            return root("".join(parts))
        case "mroot":
            return root(first, second)
        case "msub" | "msubsup":
            return scripts(first, second, third)
        case "msup":
            return scripts(first, "", second)
        case "mmultiscripts":
            at = [*(child.tag for child in node), "mprescripts"].index("mprescripts")
            before, after = (("".join(side[::2]), "".join(side[1::2])) for side in (parts[at + 1 :], parts[1:at]))
            return scripts("", *before) * any(before) + scripts(first, *after)
        case "mover":
            return stacked(first, second, "over")
        case "munder" | "munderover":
            return stacked(stacked(first, second, "under"), third, "over")
        case "menclose":
            notation = node.get("notation", "")
            commands = {"top": "overline", "bottom": "underline", "radical": "sqrt"}
            return rf"\{commands.get(notation, 'cancel' if 'strike' in notation else 'boxed')}{{{''.join(parts)}}}"
        case "mtable":
            return rows(parts)
        case "mtr" | "mlabeledtr":
            return " & ".join(parts)
        case "mspace":
            return r"\;"
        case "mfenced":
            separator = characters(node.get("separators", ",").strip()[:1])
            return fenced(node.get("open", "("), separator.join(parts), node.get("close", ")"))
        case "mrow" if len(parts) in (2, 3) and second.startswith((r"\begin", r"\genfrac")):
            opening, closing = (part.removeprefix("\\") for part in (first, third))
            if opening in tuple("([{|∣") and closing in ("", *")]}|∣"):
                return fenced(opening, second, closing)
    style = "text" if node.tag in ("mtext", "ms") else node.get("mathvariant", "normal")
    return characters((node.text or "").strip(" \t\r\n"), style) + "".join(parts)


def drawn_latex(node: _Element) -> str:
    """KaTeX and MathJax place a formula's characters one by one. Only a source saved with them can be read."""
    if (math := node.find(".//math")) is not None:
        return mathml_latex(math)
    if "katex-mathml" in node.get("class", ""):
        return flattened_latex("".join(node.itertext()))
    return str(node.xpath("string(.//@data-formula | .//@data-latex)"))


def flattened_latex(text: str) -> str:
    """Blogs strip the tags from KaTeX's MathML, which leaves the symbols and then the source: `x 2 x^2`.

    The source starts after the last blank line, or else where the words before it hold all of its symbols.
    """
    if len(paragraphs := re.split(r"\n\s*\n", text.strip())) > 1:
        return paragraphs[-1].strip()
    words = text.split()
    for at in range(1, len(words)):
        if len(words[at - 1]) > 1 and re.search(r"[\\{^_]", words[at - 1]):
            break
        symbols, source = "".join(words[:at]).translate(str.maketrans("−∣′∗", "-|'*")), " ".join(words[at:])
        drawn = re.sub(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|\\.|[{}^_&~ ]", "", source)
        if words[at] not in "^~{}" and Counter(drawn) <= Counter(symbols):
            return source
    return ""
